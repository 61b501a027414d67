"""Translates one PTX instruction to C, by the rules of NVIDIA's "Parallel Thread Execution ISA".

Each handler takes the modifiers that it understands. One that is left over makes the instruction unknown, so none is
ever ignored by accident. Approximate float instructions give the correctly rounded result.
"""

import re
from collections.abc import Callable, Iterable

from zarr_gpu.testing.ptx_operands import (
    FLOAT_TYPES,
    Scope,
    UnknownPtxError,
    bit_count,
    c_name,
    c_type,
    flushed,
    split_list,
)

_TYPE = re.compile(r"[usb](8|16|32|64)|b128|(b?f|[us])16x2|b?f16|f32|f64|pred")
_SPACES = ("global", "shared", "local", "const", "param")
_ROUNDINGS = {"rn": "NEAREST", "rz": "TOWARD_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_COMPARISONS = {name: f"{{0}}{sign}{{1}}" for name, sign in _ORDERED.items()} | {
    "ne": "{0}<{1}||{0}>{1}",
    "equ": "!({0}<{1}||{0}>{1})",
    "neu": "{0}!={1}",
    "ltu": "!({0}>={1})",
    "leu": "!({0}>{1})",
    "gtu": "!({0}<={1})",
    "geu": "!({0}<{1})",
    "num": "{0}=={0}&&{1}=={1}",
    "nan": "{0}!={0}||{1}!={1}",
}
# Memory orders, scopes and cache hints. Every access here is seen by all threads at once.
_MEMORY_HINTS = re.compile(
    r"weak|volatile|relaxed|acquire|release|acq_rel|sc|cta|gpu|sys|gl|nc|c[agsv]|lu|w[bt]|noftz"
    r"|L[12](::(evict_\w+|no_allocate|\d+B))?"
)


class Instruction:
    """An opcode with its modifiers, types and operands. The destination is the first operand."""

    def __init__(self, name: str, operands: list[str], scope: Scope) -> None:
        self.opcode, *suffixes = name.replace("::cta", "").replace("::entry", "").replace("::func", "").split(".")
        self.types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
        self.modifiers = [suffix for suffix in suffixes if suffix not in self.types]
        self.operands, self.scope = operands, scope

    @property
    def type(self) -> str:
        return self.types[-1]

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier that is among the choices; "" if there is none."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def drop_memory_hints(self) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if not _MEMORY_HINTS.fullmatch(modifier)]

    def bits(self, index: int) -> str:
        return self.scope.bits(self.operands[index])

    def value(self, index: int, ptx_type: str = "", flush: bool = False) -> str:
        return self.scope.value(self.operands[index], ptx_type or self.type, flush)

    def values(self, ptx_type: str = "", flush: bool = False) -> list[str]:
        """Return every source operand's value."""
        return [self.value(index, ptx_type, flush) for index in range(1, len(self.operands))]

    def assign(self, *expressions: str) -> str:
        """Set the destination. Where it is a pair, as in `d|p`, the second expression is for `p`."""
        return "".join(map(self.scope.assign, map(str.strip, self.operands[0].split("|")), expressions))


Handler = Callable[[Instruction], str]
_HANDLERS: dict[str, Handler] = {}
_FLOAT_HANDLERS: dict[str, Handler] = {}  # for opcodes that integers have too


def _handles(opcodes: Iterable[str], table: dict[str, Handler] = _HANDLERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


def translate_instruction(name: str, operands: str, scope: Scope) -> str:
    """Return C statements for an instruction such as `add.s32`, or raise `UnknownPtxError`."""
    instruction = Instruction(name, split_list(operands), scope)
    try:
        code = _dispatch(instruction)
    except (LookupError, ValueError) as error:  # an opcode, a mode or a number of operands that no table has
        raise UnknownPtxError(name) from error
    if instruction.modifiers:
        raise UnknownPtxError(name)
    return code


def _dispatch(ins: Instruction) -> str:
    if ins.types and ins.type.endswith("x2") and ins.opcode not in ("atom", "red"):
        return _each_half(ins)
    is_float = bool(ins.types) and ins.type in FLOAT_TYPES
    return ((is_float and _FLOAT_HANDLERS.get(ins.opcode)) or _HANDLERS[ins.opcode])(ins)


def _each_half(ins: Instruction) -> str:
    """Run an instruction on pairs of 16-bit values as two instructions."""
    sources, modifiers, code = ins.operands[1:], ins.modifiers, "u16 halves[2];"
    ins.types, targets = [name.removesuffix("x2") for name in ins.types], ins.operands[0]
    for half, target in enumerate(targets.split("|") if ins.opcode == "setp" else ("<low>", "<high>")):
        ins.scope.symbols |= {"<low>": "halves[0]", "<high>": "halves[1]"}
        ins.scope.symbols |= {f"<{i}>": f"((u32){ins.scope.bits(it)}>>{16 * half})" for i, it in enumerate(sources)}
        ins.operands, ins.modifiers = [target, *(f"<{i}>" for i in range(len(sources)))], modifiers.copy()
        code += f"{{{_dispatch(ins)}}}"
    return code if ins.opcode == "setp" else code + ins.scope.assign(targets, "(u32)halves[1]<<16|halves[0]")


# Moving data


def _vector(operand: str) -> list[str]:
    return split_list(operand.strip("{}"))


def _pointer(ins: Instruction, operand: str, size: int, access: str) -> str:
    """Return an expression that checks an access such as `[%rd1+8]`, and gives the bytes' place on the host."""
    operand, space = operand.strip("[] "), ins.take(*_SPACES)
    ins.drop_memory_hints()
    address = ins.scope.bits(operand)
    if space == "param" and operand.partition("+")[0].strip() in ins.scope.parameters:
        return address
    checker = {"": "generic", "const": "global", "param": "local"}.get(space, space)
    return f"sim_{checker}_at({address},{size},{access})"


@_handles(["ld", "ldu", "st"])
def _load_or_store(ins: Instruction) -> str:
    is_store, element = ins.opcode == "st", c_type(ins.type)
    values, address = reversed(ins.operands) if is_store else ins.operands
    ins.take("v2", "v4", "v8")
    registers = _vector(values)
    size = bit_count(ins.type) // 8 * len(registers)
    code = f"{element}*p=({element}*){_pointer(ins, address, size, 'STORE' if is_store else 'LOAD')};"
    for i, register in enumerate(registers):
        code += f"p[{i}]={ins.scope.bits(register)};" if is_store else ins.scope.assign(register, f"p[{i}]")
    return code


_ATOMIC_FORMS = {name: f"old{sign}{{0}}" for name, sign in _BITWISE.items()} | {
    "add": "old+{0}",
    "min": "old<{0}?old:{0}",
    "max": "old>{0}?old:{0}",
    "inc": "old>={0}?0:old+1",
    "dec": "!old||old>{0}?{0}:old-1",
    "exch": "{0}",
    "cas": "old=={0}?{1}:old",
}


@_handles(["atom", "red"])
def _atomic(ins: Instruction) -> str:
    if ins.opcode == "red":
        ins.operands.insert(0, "_")
    element, half = c_type(ins.type), ins.type.removesuffix("x2")
    if half not in FLOAT_TYPES:
        new = _ATOMIC_FORMS[ins.take(*_ATOMIC_FORMS)].format(*(ins.value(i) for i in range(2, len(ins.operands))))
    elif not ins.take("add"):
        raise UnknownPtxError
    elif half == ins.type:
        new = f"{half}_bits((double){half}_of(old)+{ins.value(2)})"
    else:
        form = f"(u32){half}_bits((double){half}_of(old>>{{0}})+{half}_of({ins.bits(2)}>>{{0}}))<<{{0}}"
        new = f"{form.format(0)}|{form.format(16)}"
    pointer = _pointer(ins, ins.operands[1], bit_count(ins.type) // 8, "ATOMIC")
    return f"{element}*p={pointer},old=*p;*p={new};" + ins.assign("old")


@_handles(["mov"])
def _move(ins: Instruction) -> str:
    (target, source), whole = ins.operands, c_type(ins.type)
    if "{" not in target + source:
        is_decimal = ins.type in FLOAT_TYPES and "." in source
        return ins.assign(f"{ins.type}_bits({ins.value(1)})" if is_decimal else ins.value(1, _bits_type(ins.type)))
    parts = _vector(source if "{" in source else target)
    width = bit_count(ins.type) // len(parts)
    if "{" in source:
        return ins.assign("|".join(f"({whole})(u{width}){ins.scope.bits(p)}<<{i * width}" for i, p in enumerate(parts)))
    pieces = (ins.scope.assign(part, f"(u{width})(whole>>{i * width})") for i, part in enumerate(parts))
    return f"{whole} whole={ins.bits(1)};{''.join(pieces)}"


def _bits_type(ptx_type: str) -> str:
    return ptx_type if ptx_type == "pred" else c_type(ptx_type)


@_handles(["cvta"])
def _convert_address(ins: Instruction) -> str:
    """Only an address in shared memory differs from its generic form."""
    sign = "-" if ins.take("to") else "+"
    return ins.assign(ins.bits(1) + (f"{sign}(u64)sim_shared" if ins.take(*_SPACES) == "shared" else ""))


@_handles(["isspacep"])
def _is_in_space(ins: Instruction) -> str:
    return ins.assign(f"sim_space_of({ins.bits(1)})=={_mode(ins, 'global', 'shared', 'local')}")


def _mode(ins: Instruction, *choices: str) -> str:
    """Take a modifier that must be there, and return it in capitals, as kernel.h has it."""
    if mode := ins.take(*choices):
        return mode.upper()
    raise UnknownPtxError


@_handles(["selp"])
def _select(ins: Instruction) -> str:
    return ins.assign(f"{ins.bits(3)}?{ins.bits(1)}:{ins.bits(2)}")


@_handles(["slct"])
def _select_by_sign(ins: Instruction) -> str:
    return ins.assign(f"{ins.value(3, flush=bool(ins.take('ftz')))}>=0?{ins.bits(1)}:{ins.bits(2)}")


# Floats, conversions and comparisons

_FLOAT_FORMS = {
    "add": "{0}+{1}",
    "sub": "{0}-{1}",
    "mul": "{0}*{1}",
    "div": "{0}/{1}",
    "neg": "-{0}",
    "rcp": "1/{0}",
    "min": "minimum({0},{1})",
    "max": "maximum({0},{1})",
    "fma": "__builtin_fma{f}({0},{1},{2})",
    "mad": "__builtin_fma{f}({0},{1},{2})",
    "abs": "__builtin_fabs{f}({0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1/__builtin_sqrt({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
    "lg2": "__builtin_log2({0})",
    "ex2": "__builtin_exp2({0})",
}


def _rounded(ins: Instruction, ptx_type: str, form: str, values: list[str], flush: bool) -> str:
    """Return an expression for the bits of a float result, with the instruction's rounding and clamping."""
    form = f"saturate({form})" if ins.take("sat") else form
    form = f"({{{{double r={form};r<0?0:r;}}}})" if ins.take("relu") else form
    rounding, suffix = _ROUNDINGS[ins.take(*_ROUNDINGS) or "rn"], "f" * (ptx_type == "f32")
    form = flushed(f"{ptx_type}_bits({form})", ptx_type, flush)
    if rounding == "NEAREST":
        return form.format(*values, f=suffix)
    # Volatile variables keep the compiler from moving the arithmetic out from between the two calls.
    copies = "".join(f"volatile typeof({value}) x{i}={value};" for i, value in enumerate(values))
    result = form.format(*(f"x{i}" for i in range(len(values))), f=suffix)
    return f"({{{copies}sim_set_rounding({rounding});volatile u64 x={result};sim_set_rounding(NEAREST);x;}})"


@_handles(_FLOAT_FORMS, _FLOAT_HANDLERS)
def _float_arithmetic(ins: Instruction) -> str:
    flush, form = bool(ins.take("ftz")), _FLOAT_FORMS[ins.opcode]
    ins.take("approx", "full")
    values = [value if ins.type == "f32" else f"(double){value}" for value in ins.values(flush=flush)]
    if len(values) != len(set(re.findall(r"\{\d\}", form))):
        raise UnknownPtxError
    if ins.take("NaN"):
        form = f'{{0}}!={{0}}||{{1}}!={{1}}?__builtin_nan(""):{form}'
    return ins.assign(_rounded(ins, ins.type, form, values, flush))


@_handles(["copysign"])
def _copy_sign(ins: Instruction) -> str:
    sign = f"{1 << bit_count(ins.type) - 1}ULL"
    return ins.assign(f"({ins.bits(1)}&{sign})|({ins.bits(2)}&~{sign})")


@_handles(["cvt"])
def _convert(ins: Instruction) -> str:
    (target, source), has_ftz = ins.types, bool(ins.take("ftz"))
    values = ins.values(source, has_ftz and source == "f32")
    if whole := ins.take(*_TO_WHOLE):
        values = [f"__builtin_{_TO_WHOLE[whole]}({value})" for value in values]
    if target.endswith("x2"):  # the first source goes to the upper half
        modifiers, halves = ins.modifiers, []
        for value in values:
            ins.modifiers = modifiers.copy()
            halves.append(_rounded(ins, target[:-2], "{0}", [value], False))
        upper, lower = halves
        return ins.assign(f"(u32){upper}<<16|{lower}")
    if target in FLOAT_TYPES:
        return ins.assign(_rounded(ins, target, "{0}", values, has_ftz and target == "f32"))
    (value,), bounds, saturates = values, _bounds(target), ins.take("sat")
    if source in FLOAT_TYPES:
        value = f"sim_to_integer({value},{bounds},{int(source != 'f64' and bit_count(target) < 64)})"
    elif saturates:
        value = f"sim_saturate({value},{bounds})"
    return ins.assign(f"({c_type(target)}){value}")


def _bounds(ptx_type: str) -> str:
    """Return the width and the signedness, as the functions of kernel.h take them."""
    return f"{bit_count(ptx_type)},{int(ptx_type[0] == 's')}"


@_handles(["setp", "set"])
def _compare(ins: Instruction) -> str:
    flush, how, combine = bool(ins.take("ftz")), ins.take(*_COMPARISONS), ins.take(*_BITWISE)
    form = _COMPARISONS["neu" if how == "ne" and ins.type not in FLOAT_TYPES else how]
    other = _BITWISE[combine] + ins.value(3, "pred") if combine else ""
    code = f"u8 holds={form.format(ins.value(1, flush=flush), ins.value(2, flush=flush))},"
    code += f"yes=holds{other},no=(!holds){other};"
    if ins.opcode == "setp":
        return code + ins.assign("yes", "no")
    return code + ins.assign(f"yes?{f'{ins.types[0]}_bits(1)' if ins.types[0] in FLOAT_TYPES else '~0u'}:0")


_FLOAT_CLASSES = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0})",
    "number": "{0}=={0}",
    "notanumber": "{0}!={0}",
    "normal": "__builtin_isnormal({0})||{0}==0",
    "subnormal": "__builtin_fpclassify(0,0,0,1,0,{0})",
}


@_handles(["testp"])
def _classify(ins: Instruction) -> str:
    return ins.assign(f"!!({_FLOAT_CLASSES[ins.take(*_FLOAT_CLASSES)].format(ins.value(1))})")


# Integers

# {0} to {3} are the sources, {u1} to {u3} the same as u32, {n} the width, and {U} an unsigned type that is no narrower.
_INTEGER_FORMS = {name: f"{{0}}{sign}{{1}}" for name, sign in _BITWISE.items()} | {
    "not": "{0}^{ones}",
    "cnot": "!{0}",
    "neg": "-({U}){0}",
    "abs": "{0}<0?-({U}){0}:{0}",
    "min": "{0}<{1}?{0}:{1}",
    "max": "{0}>{1}?{0}:{1}",
    "sad": "({U}){2}+({0}<{1}?({U}){1}-{0}:({U}){0}-{1})",
    # The processor would trap where a GPU gives some value.
    "div": "!{1}?-1:{signed}&&{1}==-1?-({U}){0}:{0}/{1}",
    "rem": "!{1}?-1:{signed}&&{1}==-1?0:{0}%{1}",
    "shl": "{u1}>={n}?0:({U}){0}<<{u1}",
    "shr": "{u1}>={n}?-({0}<0):{0}>>{u1}",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0}?__builtin_clzll({0})-(64-{n}):{n}",
    "brev": "sim_brev({0},{n})",
    "bfe": "sim_bfe({0},{u1},{u2},{n},{signed})",
    "bfi": "sim_bfi({0},{1},{u2},{u3},{n})",
    "fns": "sim_fns({0},{1},{2})",
    "lop3": "sim_lop3({0},{1},{2},{3})",
}


@_handles(_INTEGER_FORMS)
def _integer_arithmetic(ins: Instruction) -> str:
    width, form = bit_count(ins.type), _INTEGER_FORMS[ins.opcode]
    names = {f"u{i}": value for i, value in enumerate(ins.values("u32"))}
    names |= {"n": str(width), "U": f"u{max(width, 32)}", "ones": "1" if ins.type == "pred" else "~0ULL"}
    result = form.format(*ins.values(), signed=int(ins.type[0] == "s"), **names)
    return ins.assign(f"({result})<0?0:({result})" if ins.take("relu") else result)


@_handles(["add", "addc", "sub", "subc", "mul", "mad", "madc", "mul24", "mad24"])
def _add_or_multiply(ins: Instruction) -> str:
    width, sign, letter = bit_count(ins.type), "-" if ins.opcode[0] == "s" else "+", c_type(ins.type)[0]
    a, b, *addend = ins.values()
    if ins.opcode[0] == "m":
        part = _mode(ins, "lo", "hi", "wide")
        if part == "WIDE":
            return ins.assign(f"(u64){a}*(u64){b}" + (f"+{ins.bits(3)}" if addend else ""))
        is_24 = ins.opcode.endswith("24")
        if is_24:
            a, b = (f"(({letter}32)((u32){value}<<8)>>8)" for value in (a, b))
        wide = f"{letter}{128 if width == 64 else 64}"
        product = f"(u64){a}*(u64){b}" if part == "LO" else f"({wide}){a}*{b}>>{16 if is_24 else width}"
        a, b = f"({letter}{width})({product})", addend[0] if addend else "0"
    if ins.take("sat"):
        return ins.assign(f"sim_saturate((s128){a}{sign}{b},{_bounds(ins.type)})")
    carry = f"{sign}t->carry" if ins.opcode[-1] == "c" else ""
    if not ins.take("cc"):
        return ins.assign(f"(u{max(width, 32)}){a}{sign}(u{max(width, 32)}){b}{carry}")
    return f"u128 sum=(u128)(u{width}){a}{sign}(u{width}){b}{carry};t->carry=sum>>{width}&1;" + ins.assign("sum")


def _bit_number(ins: Instruction, mode: str, index: int) -> str:
    value = ins.value(index, "u32")
    return f"({value}&31)" if mode == "WRAP" else f"({value}>32?32:{value})"


@_handles(["shf"])
def _funnel_shift(ins: Instruction) -> str:
    count = _bit_number(ins, _mode(ins, "wrap", "clamp"), 3)
    shift = f"<<{count}>>32" if _mode(ins, "l", "r") == "L" else f">>{count}"
    return ins.assign(f"((u64){ins.value(2)}<<32|{ins.value(1)}){shift}")


@_handles(["bmsk"])
def _bit_mask(ins: Instruction) -> str:
    mode = _mode(ins, "wrap", "clamp")
    return ins.assign(f"((1ULL<<{_bit_number(ins, mode, 2)})-1)<<{_bit_number(ins, mode, 1)}")


@_handles(["szext"])
def _extend(ins: Instruction) -> str:
    length = _bit_number(ins, _mode(ins, "wrap", "clamp"), 2)
    return ins.assign(f"sim_bfe({ins.value(1)},0,{length},{_bounds(ins.type)})")


@_handles(["bfind"])
def _find_top_bit(ins: Instruction) -> str:
    width, value = bit_count(ins.type), ins.value(1)
    position = f"__builtin_clzll(x)-{64 - width}" if ins.take("shiftamt") else "63-__builtin_clzll(x)"
    return f"u{width} x={value}<0?~{value}:{value};" + ins.assign(f"x?{position}:~0u")


# The selectors that each mode means, by the two low bits of the last operand.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


@_handles(["prmt"])
def _permute(ins: Instruction) -> str:
    a, b, selectors = ins.values()
    if mode := ins.take(*_PERMUTATIONS):
        selectors = f"{_PERMUTATIONS[mode]}ULL>>({selectors}&3)*16"
    return ins.assign(f"sim_prmt({a},{b},{selectors})")


def _packed(ins: Instruction, index: int, ptx_type: str, width: int) -> list[str]:
    """Return the bytes or halves of a 32-bit operand, the lowest first."""
    return [f"(s64)({ptx_type[0]}{width})({ins.bits(index)}>>{at})" for at in range(0, 32, width)]


@_handles(["dp2a", "dp4a"])
def _dot_product(ins: Instruction) -> str:
    a, b = _packed(ins, 1, ins.types[0], 32 // int(ins.opcode[2])), _packed(ins, 2, ins.types[1], 8)
    products = zip(a, b[2:] if ins.take("lo", "hi") == "hi" else b, strict=False)
    return ins.assign("+".join([ins.bits(3), *map("*".join, products)]))


_VIDEO_FORMS = {
    "vadd": "{0}+{1}",
    "vsub": "{0}-{1}",
    "vavrg": "{0}+{1}+({0}+{1}>=0)>>1",
    "vabsdiff": "__builtin_llabs({0}-{1})",
    "vmin": _INTEGER_FORMS["min"],
    "vmax": _INTEGER_FORMS["max"],
}


@_handles(name + count for name in (*_VIDEO_FORMS, "vset") for count in "24")
def _video(ins: Instruction) -> str:
    """The instructions behind `__vadd4`, `__vcmpeq2` and the like, without selectors."""
    name, width = ins.opcode[:-1], 32 // int(ins.opcode[-1])
    form = _COMPARISONS[ins.take(*_COMPARISONS)] if name == "vset" else _VIDEO_FORMS[name]
    results = list(map(form.format, _packed(ins, 1, ins.types[-2], width), _packed(ins, 2, ins.types[-1], width)))
    if ins.take("sat"):
        results = [f"sim_saturate({result},{width},{int(ins.types[0] == 's32')})" for result in results]
    if ins.take("add"):
        return ins.assign("+".join([ins.bits(3), *(f"({result})" for result in results)]))
    return ins.assign("|".join(f"(u32)(u{width})({result})<<{i * width}" for i, result in enumerate(results)))


# Warps and barriers


def _collective(ins: Instruction, kind: str, value: str, lane: str = "0", clamp: str = "0") -> str:
    ins.take("sync")
    return f"sim_warp({kind},{ins.bits(-1)},{value},{lane},{clamp})"


@_handles(["shfl"])
def _shuffle(ins: Instruction) -> str:
    value, lane, clamp, _mask = ins.values()
    call = _collective(ins, f"SHUFFLE_{_mode(ins, 'up', 'down', 'bfly', 'idx')}", value, lane, clamp)
    return f"u64 found={call};" + ins.assign("found", "found>>32")


@_handles(["vote"])
def _vote(ins: Instruction) -> str:
    predicate, _mask = ins.values("pred")
    yes, no = _collective(ins, "BALLOT", predicate), _collective(ins, "BALLOT", f"!{predicate}")
    forms = {"ballot": yes, "any": f"!!{yes}", "all": f"!{no}", "uni": f"!{yes}|!{no}"}
    return ins.assign(forms[ins.take(*forms)])


@_handles(["match"])
def _match(ins: Instruction) -> str:
    alike = _collective(ins, "MATCH", ins.value(1))
    if _mode(ins, "any", "all") == "ANY":
        return ins.assign(alike)
    code = f"u32 alike={alike},all={_collective(ins, 'BALLOT', '1')};"
    return code + ins.assign("alike==all?all:0", "alike==all")


@_handles(["redux"])
def _reduce(ins: Instruction) -> str:
    if ins.type in FLOAT_TYPES:
        raise UnknownPtxError
    return ins.assign(_collective(ins, f"REDUCE_{_mode(ins, 'add', 'min', 'max', *_BITWISE)}", ins.value(1)))


@_handles(["activemask"])
def _active_mask(ins: Instruction) -> str:
    """A GPU may run each lane by itself, and the simulator always does."""
    return ins.assign("1u<<t->lane")


@_handles(["bar", "barrier"])
def _barrier(ins: Instruction) -> str:
    if ins.take("warp"):
        return _collective(ins, "SYNC", "0") + ";"
    ins.take("cta")
    ins.take("aligned")
    kind = _mode(ins, "sync", "arrive", "red")
    number, count, *_ = *map(ins.scope.bits, ins.operands[1:-1] if kind == "RED" else ins.operands), "0"
    call = f"sim_barrier({number},{count},{int(kind != 'ARRIVE')},{{}})"
    if kind != "RED":
        return call.format(0) + ";"
    vote = ins.value(-1, "pred")
    forms = {"popc": call.format(vote), "or": "!!" + call.format(vote), "and": "!" + call.format("!" + vote)}
    return ins.assign(forms[ins.take(*forms)])


# Control flow

_STATEMENTS = {
    "ret": "return;",
    "exit": "sim_exit();return;",
    "trap": "sim_trap();return;",
    "nanosleep": "sim_yield();",
    **dict.fromkeys(("membar", "fence", "prefetch", "prefetchu"), ""),
}


@_handles(_STATEMENTS)
def _statement(ins: Instruction) -> str:
    ins.take("uni", *_SPACES)
    ins.drop_memory_hints()
    return _STATEMENTS[ins.opcode]


@_handles(["bra"])
def _branch(ins: Instruction) -> str:
    ins.take("uni")
    return f"goto {c_name(ins.operands[0])};"


@_handles(["brx"])
def _branch_by_index(ins: Instruction) -> str:
    ins.take("idx")
    ins.take("uni")
    cases = (f"case {i}:goto {c_name(label)};" for i, label in enumerate(ins.scope.branch_targets[ins.operands[1]]))
    return f"switch({ins.bits(0)}){{{''.join(cases)}default:sim_trap();}}"


@_handles(["call"])
def _call(ins: Instruction) -> str:
    """Every function takes the thread, and then the address of each result and parameter."""
    ins.take("uni")
    function = next(operand for operand in ins.operands if operand[0] != "(")
    names = [name for operand in ins.operands if operand[0] == "(" for name in split_list(operand[1:-1])]
    if not ins.scope.parameters.issuperset(names):
        raise UnknownPtxError
    arguments = "".join(f",(u8*){ins.scope.bits(name)}" for name in names)
    return f"((void(*)(Thread*{',u8*' * len(names)})){ins.scope.bits(function)})(t{arguments});"
