"""`conditional`: a mask before each chunk says which of a list of codecs were applied to it."""

from collections.abc import Sequence
from itertools import accumulate

from zarr_gpu.codecs.base import Codec, Form, Source, as_bytes, join
from zarr_gpu.codecs.chain import MAX_CODECS, check_round_trip, source_after
from zarr_gpu.codecs.registry import bind_codec
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Values

MAX_HEADER_BITS = 1 << 16


class Conditional(Codec):
    """Writes with every codec applied, or with none if they make the chunk larger."""

    def configure(self, settings: Settings, source: Source) -> None:
        specs = settings.codecs("codecs")
        if len(specs) > MAX_CODECS:
            raise settings.invalid("codecs", f"at most {MAX_CODECS} codecs")
        self._codecs: list[Codec] = []
        for spec in specs:
            self._codecs.append(bind_codec(spec, source))
            if self._codecs[-1].kind != "bytes":
                raise settings.invalid("codecs", "bytes-to-bytes codecs")
            source = source_after(self._codecs[-1], source)
        self._header_bytes, odd = divmod(
            settings.integer("header_bits", len(specs), MAX_HEADER_BITS, -(-len(specs) // 8) * 8), 8
        )
        if odd:
            raise settings.invalid("header_bits", "a multiple of 8")

    def encoded_form(self, form: Form) -> Form:
        return Form.stream(self._header_bytes + max(each.bound for each in _forms(self._codecs, form)))

    def check_writable(self, form: Form) -> None:
        for codec, each in zip(self._codecs, _forms(self._codecs, form), strict=False):
            codec.check_writable(each)

    def encode(self, values: Values) -> Values:
        encoded = values
        for codec in self._codecs:
            given, encoded = encoded, codec.encode(encoded)
            check_round_trip(codec, given, encoded, Form.array(given.dtype, given.shape), None)
        mask, encoded = (0, values) if encoded.nbytes > values.nbytes else ((1 << len(self._codecs)) - 1, encoded)
        return join(mask.to_bytes(self._header_bytes, "little"), as_bytes(encoded))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        mask = int.from_bytes(data[: self._header_bytes].data, "little")
        if mask >> len(self._codecs):
            raise CorruptChunkError("asks for a codec that is not in its list")
        applied = [codec for bit, codec in enumerate(self._codecs) if mask >> bit & 1]
        *forms, stored = _forms(applied, form)
        values = stored.conform(data[self._header_bytes :])
        for codec, each in zip(applied[::-1], forms[::-1], strict=True):
            values = each.conform(codec.decode(values, each, None))
        return values


def _forms(codecs: Sequence[Codec], first: Form) -> list[Form]:
    return list(accumulate(codecs, lambda form, codec: codec.encoded_form(form), initial=first))
