"""An extension of Griffe, which reads the docstrings for the API page. It corrects the lists of parameters.

By itself, Griffe gives every name of an entry such as `store, mode` the default of the first, takes the first choice in
`{2, 3}` for the default, and does not say which keywords `**keywords: Unpack[...]` stands for.
"""

import re

import griffe


class Parameters(griffe.Extension):
    def on_function(self, *, func, **_):
        self.correct(func)

    def on_class(self, *, cls, **_):
        self.correct(cls)

    def correct(self, item):
        sections = item.docstring.parsed if item.docstring else ()
        for section in (each for each in sections if each.kind is griffe.DocstringSectionKind.parameters):
            for entry in section.value:
                parameter = item.parameters[entry.name] if entry.name in item.parameters else None  # noqa: SIM401
                entry.annotation = written_type(entry.name, item.docstring.value)
                entry.default = parameter.default if parameter and not entry.name.startswith("*") else None
                if keys := [key for key in unpacked_keys(parameter, item) if f"`{key}`" not in entry.description]:
                    entry.description += f"\n\nIt also takes {', '.join(f'`{key}`' for key in keys)}."


def written_type(name, docstring):
    """What follows the colon in the parameter's entry, if anything."""
    entry = re.search(rf"^(?:\w+, )*{re.escape(name)}(?:, \w+)* : (.+?)(?:, optional)?$", docstring, re.MULTILINE)
    return entry and entry[1]


def unpacked_keys(parameter, item):
    annotation = parameter and parameter.annotation
    if isinstance(annotation, griffe.ExprSubscript) and annotation.canonical_path == "typing.Unpack":
        return sorted(item.modules_collection[annotation.slice.canonical_path].all_members)
    return []
