"""Translates a module of PTX, as NVRTC writes it, to C that exports the `Program` of runtime/kernel.h.

An unknown instruction fails the kernel that reaches it, so the module's other kernels still run. Anything else that is
unknown fails the translation.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zarr_gpu.testing.ptx_instructions import translate_instruction
from zarr_gpu.testing.ptx_operands import (
    IDENTIFIER,
    Scope,
    UnknownPtxError,
    bit_count,
    c_name,
    c_string,
    split_list,
)

# Comments, and directives that do not change what the code does.
_IGNORED = re.compile(
    r"//.*|/\*(?s:.*?)\*/|^\s*\.(?:version|target|address_size|file|loc)\b.*|\.pragma\s[^;]*;|\.section\s[^}]*\}"
    rf"|^\s*{IDENTIFIER}\s*:\s*\.callprototype[^;]*;",
    re.MULTILINE,
)
_VARIABLE = re.compile(
    r"(?P<linkage>(?:\.(?:visible|extern|weak|common)\s+)*)\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<type>[usbf]\d+)\s+(?:\.ptr\s*(?:\.[a-z]+\s+)?\.align\s+\d+\s+)?"
    rf"(?P<name>{IDENTIFIER})\s*(?P<shape>(?:\[\d*\])*)\s*(?:=(?P<values>.*))?",
    re.DOTALL,
)
_FUNCTION = re.compile(
    rf"\.(?P<kind>entry|func)\s*(?:\((?P<results>.*?)\))?\s*(?P<name>{IDENTIFIER})\s*(?:\((?P<parameters>.*?)\))?",
    re.DOTALL,
)
_BRANCH_TARGETS = re.compile(rf"^\s*({IDENTIFIER})\s*:\s*\.branchtargets([^;]*);", re.MULTILINE)
_TOKEN = re.compile(rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{IDENTIFIER})\s*:(?!:)|(?P<statement>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<name>[\w.:]+)\s*(?P<operands>.*)", re.DOTALL)
_DEVICE_FUNCTIONS = {"vprintf": "sim_vprintf", "__assertfail": "sim_assertfail"}

# Variables lie this far apart, so that an overrun meets none. The runtime keeps global bounds for every 512 bytes.
_GLOBAL_GAP_BYTES, _SHARED_GAP_BYTES = 512, 256


class Variable(NamedTuple):
    name: str
    space: str
    is_extern: bool
    element_bits: int
    size: int
    alignment: int
    values: list[str]


class Function(NamedTuple):
    name: str
    is_kernel: bool
    parameters: list[Variable]  # the results come first
    max_threads: int
    body: str | None


def translate(ptx: str) -> str:
    """Return the C source for a module, or raise `UnknownPtxError`."""
    return _Module(list(_declarations(_IGNORED.sub("", ptx)))).source()


def _variable(text: str) -> Variable:
    if not (found := _VARIABLE.fullmatch(text.strip())):
        raise UnknownPtxError(f"the declaration {text.strip()[:200]!r} is not simulated")
    values = split_list(re.sub(r"generic\((.*?)\)|[{}]", r"\1", found["values"] or ""))
    bits, lengths = bit_count(found["type"]), re.findall(r"\[(\d*)\]", found["shape"])
    size = math.prod(int(length or len(values)) for length in lengths) * bits // 8
    alignment = int(found["alignment"] or bits // 8)
    return Variable(found["name"], found["space"], "extern" in found["linkage"], bits, size, alignment, values)


def _declarations(ptx: str) -> Iterator[Variable | Function]:
    start = 0
    while mark := re.compile(r"[;{=]").search(ptx, start):
        head = ptx[start : mark.start()]
        end = _closing_brace(ptx, mark.start()) if mark[0] == "{" else ptx.index(";", start)
        if found := _FUNCTION.search(head):
            parameters = split_list(found["results"] or "") + split_list(found["parameters"] or "")
            bound = re.search(r"\.(?:maxntid|reqntid)\s+([\d, ]+)", head)
            max_threads = math.prod(map(int, bound[1].split(","))) if bound else 1024
            body = ptx[mark.start() : end + 1] if mark[0] == "{" else None
            yield Function(found["name"], found["kind"] == "entry", list(map(_variable, parameters)), max_threads, body)
        else:
            yield _variable(ptx[start:end])
        start = end + 1


def _closing_brace(text: str, opening: int) -> int:
    depth = 0
    for brace in re.compile(r"[{}]").finditer(text, opening):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise UnknownPtxError("a brace is not closed")


class _Layout:
    """Gives variables their offsets in one block of memory."""

    def __init__(self, gap_bytes: int = 0) -> None:
        self._gap_bytes, self._end = gap_bytes, 0
        self.places: list[tuple[Variable, int]] = []

    def add(self, variable: Variable) -> int:
        alignment = max(variable.alignment, self._gap_bytes)
        offset = -(-(self._end + self._gap_bytes) // alignment) * alignment
        self._end = offset + variable.size
        self.places.append((variable, offset))
        return offset

    def table(self, names: Iterable[str] | None = None) -> str:
        """Return a C list of `Variable`, with all of them or the named ones."""
        rows = (
            f"{{{c_string(variable.name)},{offset},{variable.size}}},"
            for variable, offset in self.places
            if names is None or variable.name in names
        )
        return f"(const Variable[]){{{''.join(rows)}{{0}}}}"


class _Module:
    def __init__(self, declarations: list[Variable | Function]) -> None:
        self._globals, self._shared = _Layout(_GLOBAL_GAP_BYTES), _Layout(_SHARED_GAP_BYTES)
        self._functions = {each.name: each for each in declarations if isinstance(each, Function) and each.body}
        self._names_in = {name: set(re.findall(IDENTIFIER, each.body or "")) for name, each in self._functions.items()}
        self._symbols = {name: f"(u64){function}" for name, function in _DEVICE_FUNCTIONS.items()}
        self._symbols |= {name: f"(u64){c_name(name)}" for name in self._functions}
        self._symbols |= {each.name: self._place(each) for each in declarations if isinstance(each, Variable)}

    def source(self) -> str:
        functions = self._functions.values()
        lines = ['#include "kernel.h"', *(_signature(function) + ";" for function in functions)]
        for function in functions:
            lines += [_signature(function), *self._body(function)]
        rows = [self._kernel(function, lines) for function in functions if function.is_kernel]
        lines += ["static void initialize(u8*bytes,u64 address){", *self._initial_values(), "}"]
        kernels = f"(const Kernel[]){{{''.join(rows)}{{0}}}}"
        return "\n".join([*lines, f"const Program program={{{kernels},{self._globals.table()},initialize}};\n"])

    def _place(self, variable: Variable) -> str:
        """Return an expression for the address of a variable in global, constant or shared memory."""
        if variable.space == "shared":
            return "DYNAMIC_SHARED_OFFSET" if variable.is_extern else str(self._shared.add(variable))
        if variable.is_extern:
            raise UnknownPtxError(f"{variable.name} is in another module, and linking is not simulated")
        return f"(sim_block.globals+{self._globals.add(variable)})"

    def _initial_values(self) -> Iterator[str]:
        scope = Scope({name: text.replace("sim_block.globals", "address") for name, text in self._symbols.items()})
        for variable, offset in self._globals.places:
            if variable.values:
                values = f"(u{variable.element_bits}[]){{{','.join(map(scope.bits, variable.values))}}}"
                yield f"__builtin_memcpy(bytes+{offset},{values},{len(variable.values) * variable.element_bits // 8});"

    def _kernel(self, function: Function, lines: list[str]) -> str:
        """Add the kernel's entry point to `lines`, and return its row in the table of kernels."""
        parameters, name = _Layout(), c_name(function.name)
        arguments = "".join(f",p+{parameters.add(parameter)}" for parameter in function.parameters)
        lines.append(f"static void run_{name}(Thread*t,u8*p){{{name}(t{arguments});}}")
        shared = self._shared.table(self._reachable_names(function.name))
        return f"{{{c_string(function.name)},run_{name},{function.max_threads},{parameters.table()},{shared}}},"

    def _reachable_names(self, kernel: str) -> set[str]:
        names, pending = set[str](), {kernel}
        while pending:
            names |= pending
            pending = {used for name in pending for used in self._names_in.get(name, ())} - names
        return names

    def _body(self, function: Function) -> list[str]:
        scope, body = Scope(self._symbols), function.body or ""
        scope.branch_targets = {name: split_list(labels) for name, labels in _BRANCH_TARGETS.findall(body)}
        for parameter in function.parameters:
            _add_local(scope, parameter)
        lines: list[str] = []
        open_braces: list[int] = []
        for token in _TOKEN.finditer(_BRANCH_TARGETS.sub("", body)):
            if token["brace"] == "{":
                open_braces.append(len(lines))
                lines.append("{")
            elif token["brace"]:
                open_braces.pop()
                lines.append("}")
            elif token["label"]:  # inline assembly repeats its labels, each time within braces
                lines[open_braces[-1]] += f"__label__ {c_name(token['label'])};"
                lines.append(f"{c_name(token['label'])}:;")
            elif statement := token["statement"].strip():
                is_declaration = statement[0] == "."
                lines.append(self._declare(statement, function, scope) if is_declaration else _run(statement, scope))
        return lines

    def _declare(self, text: str, function: Function, scope: Scope) -> str:
        if registers := re.fullmatch(r"\.reg\s*\.(pred|[usbf]\d+|b?f16(?:x2)?)\s+(.*)", text, re.DOTALL):
            names = [name for item in split_list(registers[2]) for name in _register_names(item)]
            used = {name: c_name(name) for name in names if name in self._names_in[function.name]}
            scope.symbols |= used
            return f"u{bit_count(registers[1])} {','.join(used.values())};" if used else ""
        variable = _variable(text)
        if variable.space not in ("local", "param"):
            scope.symbols[variable.name] = self._place(variable)
            return ""
        _add_local(scope, variable)
        return f"_Alignas({variable.alignment}) u8 {c_name(variable.name)}[{variable.size}];"


def _signature(function: Function) -> str:
    parameters = "".join(f",u8*{c_name(parameter.name)}" for parameter in function.parameters)
    return f"static void {c_name(function.name)}(Thread*restrict t{parameters})"


def _add_local(scope: Scope, variable: Variable) -> None:
    scope.symbols[variable.name] = f"(u64){c_name(variable.name)}"
    if variable.space == "param":
        scope.parameters.add(variable.name)


def _register_names(text: str) -> list[str]:
    """`%r<3>` declares `%r0`, `%r1` and `%r2`."""
    name, _, count = text.partition("<")
    return [f"{name}{number}" for number in range(int(count.rstrip(">")))] if count else [name]


def _run(statement: str, scope: Scope) -> str:
    if not (found := _INSTRUCTION.fullmatch(statement)):
        raise UnknownPtxError(f"{statement[:200]!r} is no instruction")
    try:
        code = translate_instruction(found["name"], found["operands"], scope)
    except UnknownPtxError:
        code = f"sim_unknown_instruction({c_string(statement)});"
    return f"if({scope.bits(found['guard'])}){{{code}}}" if found["guard"] else f"{{{code}}}"
