"""Builds a node out of sight, and publishes it only when it is whole. Deletes one in the same way.

The *stage* is the hidden place where a node is built. How it is published depends on the store:

- In a folder, the stage lies beside the node's path, and is renamed to it.
- For a zip file, the stage is a second zip file, which is renamed, or added to the first in one change.
- Elsewhere, a new node is built at its own path, with its metadata written last. A replacement is staged within the
  old node, and copied over it. So is any node in a folder that cannot be renamed, such as a mount point.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from zarr_gpu.engine.coherence import node_lock
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import StoreError, ZarrError
from zarr_gpu.hierarchy import creation, staging
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.deletion import NODE_FILES, Contents, delete_leftovers, node_files_at, survey
from zarr_gpu.hierarchy.place import Place, join
from zarr_gpu.metadata import consolidated
from zarr_gpu.metadata.fields import Document, dump_document
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, V2_CONSOLIDATED_FILE, V3_FILE, file_of
from zarr_gpu.stores import ozx
from zarr_gpu.stores.base import Writer
from zarr_gpu.stores.lease import Lease, Owner, leased
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.local import writer as folders
from zarr_gpu.stores.local.locks import locked
from zarr_gpu.stores.local.writer import make_folders, reporting, sync_folders
from zarr_gpu.stores.zip import ZipStore
from zarr_gpu.threads import carry_through, cleaning_up, parallel_map, release_locks_on_interrupt

# A rename fails in these ways for a mount point, and for another user's folder in one such as /tmp.
_MUST_STAY = (errno.EBUSY, errno.EXDEV, errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS)


def create_node(place: Place, node: NodeMetadata, overwrite: bool, durable: bool) -> None:
    """Create a node without values. Of several that do so at once without `overwrite`, at most one succeeds."""
    Build(place, {"": node}, overwrite, durable).run()


class Build:
    """One build of a node and its members. It can be pickled, to be published by another process.

    Call `run`, or in turn `check`, `begin` and `publish`, with `abandon` after a failure. `nodes` are by their paths
    from the new node, which is "". The stage of a `job` has that name, and is kept after a failure, for resuming.
    """

    def __init__(
        self,
        place: Place,
        nodes: Mapping[str, NodeMetadata],
        overwrite: bool,
        durable: bool,
        is_consolidated: bool = False,
        job: str | None = None,
    ) -> None:
        self.place, self._nodes, self._overwrite, self._durable = place, nodes, overwrite, durable
        for path, node in nodes.items():
            creation.check_names(place.child(path), node.zarr_format)
        self._files = _metadata_files(place, nodes, is_consolidated)
        self._owner, self._job = Owner(), job
        self._stage: Place | None = None
        self._made_folders: set[str] = set()
        self._is_publishing = False

    @property
    def site(self) -> Place:
        """Where the node is being built."""
        if self._stage is None:
            return self.place
        if isinstance(archive := self.place.store.uncached, ZipStore):
            return Place(ZipStore(f"{self._stage.name}/new{ozx.SUFFIX if ozx.is_ozx(archive.file) else '.zip'}"), "")
        store = self._stage.store
        return Place(store.at(self._stage.name), "") if isinstance(store, LocalStore) else self._stage

    def target(self, context: ArrayContext) -> ArrayContext:
        """Return the context through which the values of one of the planned arrays are written."""
        if self._stage is None:
            return replace(context, has_document=False)
        site = self.site.child(Place(context.store, context.path).relative_to(self.place))
        return ArrayContext(site.store, site.path, context.metadata, context.options, label=context.name)

    @release_locks_on_interrupt()
    def run(self, fill: Callable[[], None] | None = None) -> None:
        """Build and publish the node. `fill` writes the values, to the arrays that `target` gives."""
        replaces, store = self.check(), self.place.store.uncached
        if not replaces and fill is None and len(self._files) == 1:
            if self._create_at_once():
                return
            return self.run()
        if replaces or store.holds_files or isinstance(store, ZipStore) or not self._build_in_place(fill):
            self._build_on_stage(fill)
        return None

    def check(self) -> bool:
        """Raise if the node cannot be put at its path. Return whether it would replace another."""
        with self.place.store.writing(durable=False):  # a store that is read-only raises
            pass
        creation.settle_parents(self.place, self._nodes[""].zarr_format, self._durable)
        if staging.is_unused(self.place):
            return False
        staging.settle(self.place, self._durable)
        return bool(self._check_path().documents)

    def _check_path(self) -> Contents:
        return creation.check_path(self.place, self._nodes, self._overwrite)

    def _create_parents(self) -> None:
        creation.create_parents(self.place, self._nodes[""].zarr_format, self._durable)

    def _create_at_once(self) -> bool:
        """Create a node that is one metadata file. Return False if another writer was first."""
        with (
            node_lock(self.place.store, self.place.path),
            refreshing_copies(self.place, self._durable, members_too=True),
        ):
            self._create_parents()
            return creation.claim(self.place, self._nodes[""], self._durable)

    def _write_documents(self, place: Place, durable: bool) -> None:
        """Write the metadata files. The node's own goes last, unless the store needs it before any member."""

        def put(writer: Writer, key: str) -> None:
            writer.replace(place.prefix + key, [self._files[key]])

        steps = [[key for key in self._files if (key in NODE_FILES) == is_own] for is_own in (False, True)]
        for keys in filter(None, reversed(steps) if place.store.hides_outside_shape else steps):
            with place.store.writing(durable) as writer:
                parallel_map(partial(put, writer), keys, place.store.concurrency or None)

    def _note(self, old: Contents) -> Document:
        """Return the lease's note, by which a later writer clears the old node and what there is of the new."""
        paths = {f"{path}/" if path else "": node for path, node in self._nodes.items()}
        return old.as_note(paths, [path for path, node in paths.items() if node.node_type == "array"])

    def _build_in_place(self, fill: Callable[[], None] | None) -> bool:
        """Build at the node's own path, under its lease. Return False if there is now a node to replace."""
        place, durable = self.place, self._durable
        metadata_goes_last = not place.store.hides_outside_shape  # Icechunk takes no chunk before its array
        with leased(place.store, place.prefix) as lease:
            staging.recover(place, lease, durable)
            if (old := self._check_path()).documents:
                return False
            try:
                lease.note = self._note(old)
                lease.write(durable)
                if node_files_at(place):  # a writer that needs no lease was quicker
                    lease.note = None
                    return False
                if not metadata_goes_last:
                    self._create_parents()
                    self._write_documents(place, durable)
                if fill:
                    fill()
                with node_lock(place.store, place.path), refreshing_copies(place, durable, members_too=True):
                    lease.check()
                    if metadata_goes_last:
                        if node_files_at(place):  # by another library
                            raise creation.already_exists(place)
                        self._create_parents()
                        self._write_documents(place, durable)
                lease.note = None
            except BaseException:
                with cleaning_up():  # or else the note stays for the next writer
                    lease.check()
                    if not metadata_goes_last:
                        delete_leftovers(place, lease.note or {}, durable)
                    staging.recover(place, lease, durable)
                    _refresh_consolidated(place, durable)
                raise
        return True

    def _build_on_stage(self, fill: Callable[[], None] | None) -> None:
        try:
            self.begin()
            if fill:
                fill()
            self.publish()
        except BaseException as error:
            with cleaning_up():  # or else the next writer clears what is left
                self.abandon()
            if isinstance(error, ZarrError) and self._has_lost_race():
                raise creation.already_exists(self.place) from None
            raise
        finally:
            self._owner.has_ended = True

    def _has_lost_race(self) -> bool:
        """Return whether another writer has created the node, and so may have removed our stage."""
        with suppress(Exception):
            return not (self._overwrite or self._is_publishing) and bool(node_files_at(self.place))
        return False

    def choose_stage(self) -> None:
        """Decide where the stage lies. If the store cannot hold one, that is among the temporary files."""
        if self._stage is not None:
            return
        areas = staging.staging_areas(self.place)
        if not areas:
            area = Place(LocalStore(tempfile.gettempdir()), f"zarr_gpu-{self._owner.token}")
            self._stage, self._job = area.child(self._owner.token), None
            return
        stays = self.place.store.uncached.holds_files and (
            not folders.can_be_renamed(self.place.name)
            or (os.path.islink(self.place.name) and not node_files_at(self.place))  # a link to room elsewhere
        )
        self._stage = areas[stays].child(self._job or self._owner.token)

    def begin(self) -> None:
        """Make the stage, with the metadata and no chunks."""
        self.choose_stage()
        assert self._stage is not None
        if self._job:
            staging.remove_stage(self._stage)
        if self._stage.store.holds_files:
            with reporting(self.place.name):
                while not os.path.isdir(self._stage.name):
                    with suppress(FileNotFoundError):  # another writer has just removed the empty area
                        make_folders(self._stage.name, self._made_folders)
            if self.place.store.uncached.holds_files and not os.path.islink(self.place.name):
                folders.take_permissions(self._stage.name, self.place.name)
            if self._job:
                sync_folders(self._made_folders)
        self._write_documents(self.site, self._durable)

    def abandon(self) -> None:
        """Clean up after a failure. A publication that has begun to delete the old node is finished instead."""
        if self._is_publishing:
            staging.settle(self.place, self._durable)
            _refresh_consolidated(self.place, self._durable)
        if self._stage is not None and not self._job:
            self.remove_stage()
            for folder in sorted(self._made_folders, reverse=True)[:-1]:  # the last only gained an entry
                folders.remove_if_empty(folder)

    def remove_stage(self) -> None:
        assert self._stage is not None
        self._owner.has_ended = True
        staging.remove_stage(self._stage)

    @release_locks_on_interrupt()
    def publish(self) -> None:
        """Make the staged node the node at its path, and remove the stage."""
        assert self._stage is not None
        store = self.place.store.uncached
        if isinstance(store, ZipStore):
            self._publish_in_zip(store)
        elif not (store.holds_files and self._publish_by_renaming()):
            self._publish_by_copying()
        self.remove_stage()
        if store.holds_files or isinstance(store, ZipStore):
            staging.sweep(self.place)

    def _start_publishing(self) -> Contents:
        """Check the path and the stage again, now under the lock, and return what is to be replaced."""
        old = self._check_path()
        if not node_files_at(self.site):
            raise StoreError(f"{self.place.name} was replaced or deleted by another writer while it was being built")
        self._is_publishing = True
        return old

    def _publish_by_renaming(self) -> bool:
        """Rename the stage to the node's folder. Return False if that folder must stay."""
        place, stage = self.place, self.site.name
        if stage.startswith(f"{place.name}/"):
            return False
        while True:
            with node_lock(place.store, place.path, to_delete=self._overwrite):
                old = self._start_publishing()
                with staging.replacing(place, self._durable), reporting(place.name):
                    self._create_parents()
                    try:
                        _rename_over(stage, old)
                    except OSError as error:
                        if error.errno in (errno.ENOTEMPTY, errno.EEXIST) and node_files_at(place):
                            continue
                        if error.errno not in (*_MUST_STAY, errno.ENOTEMPTY) or os.path.islink(place.name):
                            raise
                        return False
                    if self._durable:
                        sync_folders({os.path.dirname(place.name), *self._made_folders})
                return True

    def _publish_by_copying(self) -> None:
        assert self._stage is not None
        place, durable = self.place, self._durable
        with leased(place.store, place.prefix) as lease, node_lock(place.store, place.path, to_delete=True):
            staging.recover(place, lease, durable)
            old = self._start_publishing()
            # Once the old node is gone, whoever finds the note must finish the copy.
            to_finish = {"stage": self._stage.path.rpartition("/")[2]} if old.documents else {}
            _clear_path(old, lease, self._note(old) | to_finish, durable)
            with staging.replacing(place, durable):
                self._create_parents()
                carry_through(lambda: staging.copy_node(self.site, place, durable))
                lease.note = None
            staging.sweep(place)

    def _publish_in_zip(self, store: ZipStore) -> None:
        place, site = self.place, self.site
        with node_lock(store, place.path, to_delete=self._overwrite), staging.replacing(place, self._durable):
            if place.name == store.file and self._rename_zip(store.file):
                return
            self._create_parents()
            with place.store.writing(self._durable) as writer:
                writer.replace(place.prefix + V3_FILE, None)  # takes the file's lock; reads still see the old one
                old = self._start_publishing()
                for key in chain(old.documents, old.chunks):
                    writer.replace(place.prefix + key, None)
                staging.copy_objects(site, list(chain(*staging.copy_steps(site))), place, writer)

    def _rename_zip(self, file: str) -> bool:
        """Rename the staged zip file to `file`. Return False if the old one has entries that must stay."""
        with reporting(file), locked(file) as held:
            old = self._start_publishing()
            if held and (old.foreign or (not old.documents and any(self.place.store.list_keys("")))):
                return False
            if held:
                shutil.copymode(file, self.site.name)
                os.rename(self.site.name, file)
            else:
                try:
                    os.link(self.site.name, file)
                except OSError:  # another writer was quicker, or there are no hard links
                    return False
        if self._durable:
            sync_folders({os.path.dirname(file), *self._made_folders})
        return True


def _metadata_files(place: Place, nodes: Mapping[str, NodeMetadata], is_consolidated: bool) -> dict[str, bytes]:
    """Return the bytes of every metadata file of the nodes, by key."""
    documents = {join(path, file_of(node.zarr_format, node.node_type)): node.document for path, node in nodes.items()}
    for path, node in nodes.items():
        if node.zarr_format == 2 and node.attributes:
            documents[join(path, V2_ATTRIBUTES_FILE)] = node.attributes
    if is_consolidated:
        file = V3_FILE if nodes[""].zarr_format == 3 else V2_CONSOLIDATED_FILE
        documents[file] = consolidated.write(nodes[""].zarr_format, documents.get(file, {}), dict(nodes))
    return {key: dump_document(document, f"{place.name}/{key}") for key, document in documents.items()}


def _refresh_consolidated(place: Place, durable: bool) -> None:
    with refreshing_copies(place, durable, members_too=True):
        pass


def _rename_over(stage: str, old: Contents) -> None:
    """Rename the stage over the old folder. Files there that are not Zarr's are first linked into the new one."""
    target = old.place.name
    if not old.documents:
        return os.rename(stage, target)
    for key in old.foreign_files():
        os.makedirs(os.path.dirname(f"{stage}/{key}"), exist_ok=True)
        if not (os.path.lexists(f"{stage}/{key}") and os.path.samefile(f"{target}/{key}", f"{stage}/{key}")):
            os.link(f"{target}/{key}", f"{stage}/{key}", follow_symlinks=False)
    if not folders.exchange(stage, target):
        mover = Owner()
        aside = f"{os.path.dirname(stage)}/{mover.token}{staging.ASIDE}"
        try:
            os.rename(target, aside)
            os.rename(stage, target)
        finally:
            mover.has_ended = True
    return None


def _clear_path(old: Contents, lease: Lease, note: Document, durable: bool) -> None:
    """Delete the old node, with `note` in its lease. It leaves the consolidated metadata before it loses a chunk."""
    with staging.replacing(old.place, durable):
        lease.note = note
        lease.write(durable)
        if not old.place.store.hides_outside_shape:
            old.delete_root(durable)
    with staging.replacing(old.place, durable):
        old.delete(durable)


@release_locks_on_interrupt()
def delete_node(place: Place, durable: bool) -> bool:
    """Delete a node's metadata, chunks and members, and no other files. Return False if there was none of it."""
    was_unsettled = staging.settle(place, durable)
    if not node_files_at(place):
        return was_unsettled
    try:
        if isinstance(store := place.store.uncached, ZipStore):
            with node_lock(store, place.path, to_delete=True), staging.replacing(place, durable):
                old = survey(place)
                store.delete([place.prefix + key for key in chain(old.documents, old.chunks)], durable)
        elif not (store.holds_files and _delete_by_renaming(place, durable)):
            _delete_in_steps(place, durable)
        staging.sweep(place)
    except BaseException:
        with cleaning_up():  # or else the next writer clears what is left
            staging.settle(place, durable)
            _refresh_consolidated(place, durable)
        raise
    return True


def _delete_by_renaming(place: Place, durable: bool) -> bool:
    """Move the node's folder into a staging area, to be removed. Return False if the folder must stay."""
    if not folders.can_be_renamed(place.name):
        return False
    area, mover = staging.staging_areas(place)[0], Owner()
    try:
        with node_lock(place.store, place.path, to_delete=True):
            if survey(place).foreign_files():
                return False
            with staging.replacing(place, durable), reporting(place.name):
                try:
                    os.makedirs(area.name, exist_ok=True)
                    os.rename(place.name, area.child(mover.token).name)
                except OSError:  # even on a full disk, the files can be deleted one by one
                    if os.path.islink(place.name):
                        raise
                    return False
                if durable:
                    sync_folders({os.path.dirname(place.name)})
    finally:
        mover.has_ended = True
    return True


def _delete_in_steps(place: Place, durable: bool) -> None:
    """Delete the objects one by one, with a note from which a later writer can finish."""
    try:
        with leased(place.store, place.prefix) as lease, node_lock(place.store, place.path, to_delete=True):
            _clear_path(old := survey(place), lease, old.as_note(), durable)
            lease.note = None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        with node_lock(place.store, place.path, to_delete=True), staging.replacing(place, durable):
            survey(place).delete(durable)  # with no room for a note, as deleting is the way to make room
    if place.store.uncached.holds_files:
        folders.remove_if_empty(place.name)
