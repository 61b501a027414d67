"""PTX's types and operands as C expressions. A register is an unsigned integer that holds the bits of its value."""

import re

FLOAT_TYPES = ("f16", "bf16", "f32", "f64")
IDENTIFIER = r"[A-Za-z_$%][\w$]*"

_SPECIAL_REGISTERS = {
    **{f"%tid.{axis}": f"t->tid[{i}]" for i, axis in enumerate("xyz")},
    **{
        f"%{name}.{axis}": f"sim_block.{name}[{i}]"
        for name in ("ntid", "ctaid", "nctaid")
        for i, axis in enumerate("xyz")
    },
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer"), "(++sim_block.clock)"),
    "%laneid": "t->lane",
    "%warpid": "t->warp",
    "%smid": "sim_block.smid",
    "%nsmid": "sim_block.nsmid",
    "%dynamic_smem_size": "sim_block.dynamic_shared_bytes",
    "%lanemask_eq": "(1u<<t->lane)",
    "%lanemask_lt": "((1u<<t->lane)-1)",
    "%lanemask_le": "((2u<<t->lane)-1)",
    "%lanemask_ge": "(~0u<<t->lane)",
    "%lanemask_gt": "(~1u<<t->lane)",
    "WARP_SZ": "32",
}
_INTEGER = re.compile(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?", re.ASCII)
_FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL = re.compile(r"-?\d+\.\d*([eE][-+]?\d+)?", re.ASCII)
_LIST_ITEM = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^,])+")


class UnknownPtxError(ValueError):
    """PTX that the simulator does not know."""


def bit_count(ptx_type: str) -> int:
    if ptx_type == "pred":
        return 8
    return 32 if ptx_type.endswith("x2") else int(ptx_type.lstrip("usbf"))


def c_type(ptx_type: str) -> str:
    """Return the integer type of kernel.h that holds the bits of a PTX type."""
    return f"{'s' if ptx_type[0] == 's' and ptx_type[-2:] != 'x2' else 'u'}{bit_count(ptx_type)}"


def c_name(name: str) -> str:
    if not re.fullmatch(IDENTIFIER, name, re.ASCII):
        raise UnknownPtxError(f"{name!r} is no identifier")
    return f"r_{name[1:]}" if name[0] == "%" else f"v_{name}"


def c_string(text: str) -> str:
    return '"' + re.sub(r"[^\w .,%$\[\]{}+|!@:-]", " ", " ".join(text.split()), flags=re.ASCII) + '"'


def split_list(text: str) -> list[str]:
    """Split at the commas that no brackets enclose."""
    return [item for item in map(str.strip, _LIST_ITEM.findall(text)) if item]


class Scope:
    """The names that an instruction may use. Only they and numbers get from PTX into the C source."""

    def __init__(self, symbols: dict[str, str]) -> None:
        self.symbols = _SPECIAL_REGISTERS | symbols  # the C expression of each register, and of each address
        self.branch_targets: dict[str, list[str]] = {}
        self.parameters: set[str] = set()

    def bits(self, operand: str) -> str:
        """Return an expression for the operand's bits, in a type of any width."""
        operand = operand.strip()
        if operand in self.symbols:
            return self.symbols[operand]
        if _FLOAT_BITS.fullmatch(operand):
            return f"0x{operand[2:]}ULL"
        if _INTEGER.fullmatch(operand):
            return f"({operand.rstrip('U')}ULL)"
        if operand.startswith("!"):
            return f"(!{self.bits(operand[1:])})"
        if "+" in operand:
            return f"({'+'.join(map(self.bits, operand.split('+')))})"
        raise UnknownPtxError(f"the operand {operand!r} is unknown")

    def value(self, operand: str, ptx_type: str, flush: bool = False) -> str:
        """Return an expression for the operand's value. With `flush`, a subnormal float32 is zero."""
        if ptx_type == "pred":
            return f"({self.bits(operand)}&1)"
        if ptx_type not in FLOAT_TYPES:
            return f"(({c_type(ptx_type)}){self.bits(operand)})"
        if _DECIMAL.fullmatch(operand):
            return f"({operand})"
        if _FLOAT_BITS.fullmatch(operand):
            ptx_type = "f32" if operand[1] in "fF" else "f64"
        return f"{ptx_type}_of({flushed(self.bits(operand), ptx_type, flush)})"

    def assign(self, operand: str, expression: str) -> str:
        return f"(void)({expression});" if operand == "_" else f"{self.bits(operand)}={expression};"


def flushed(bits: str, ptx_type: str, flush: bool) -> str:
    return f"{ptx_type}_flush({bits})" if flush and ptx_type in ("f16", "f32") else bits
