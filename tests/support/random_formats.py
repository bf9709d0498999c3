"""Draws the text of a random, legal format: a core, its storage, its scales and its zero point, each on its own."""

from dataclasses import dataclass

GROUPS = (16, 32, 48, 64, 128)
NARROW_FLOATS = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e5m2")
_ORDERS = (
    "n, k",
    "n, k",
    "k, n",
    "n, k // 8, k % 2 * 4 + k % 8 // 2",
    "k, n // 8, n % 2 * 4 + n % 8 // 2",
    "k // 8, n, k % 8",
    "n // 16, k // 32, n % 16, k % 32",
    "n, k // 32, k % 16, k % 32 // 16",
    "(n * K + k) // 2, 1 - (n * K + k) % 2",
)


@dataclass(frozen=True)
class Core:
    type: str
    bits: int
    unsigned: bool = False


def draw_core(rng):
    kind, bits = rng.choice(["uint", "uint", "int", "builtin", "float", "table"]), rng.choice([*range(1, 9), 4, 4])
    if kind == "builtin":
        name = rng.choice([*NARROW_FLOATS, "float8_e4m3fnuz"])
        return Core(name, int(name[5]))
    if kind == "float":
        exp = rng.randint(1, 4)
        man = rng.randint(0, min(7 - exp, 4))
        special = rng.choice(["finite", "finite", "fnuz", "fn", "ieee"]) if exp > 1 else "finite"
        return Core(f"float(exp = {exp}, man = {man}, special = {special})", 1 + exp + man)
    if kind == "table":
        bits = rng.choice([1, 2, 3, 4, 4, 5, 8])
        # Small integers are exact in every carrier; the others are in none.
        whole = rng.random() < 0.4
        entries = [rng.randint(-12, 12) if whole else round(rng.uniform(-1, 1), 4) for _ in range((1 << bits) - 1)]
        entries.insert(rng.randrange(1 << bits), 12 if whole else 1)
        return Core(f"table({', '.join(map(str, entries))})", bits)
    bits = max(bits, 2) if kind == "int" and rng.random() < 0.8 else bits
    return Core(f"{kind}{bits}", bits, unsigned=kind == "uint")


def draw_format(rng, name, *, encoded=False, core=None):
    """The definition of format `name`. It surely has an `encode` if `encoded`, and sometimes otherwise."""
    core = core or draw_core(rng)
    group = rng.choice(GROUPS)
    grains = ["tensor", "row", "row", "group", "group", "group", "group_major", "block", "swizzled", "struct"]
    grain = rng.choice(grains if encoded else [*grains, "column", "flat", "act_order", "struct"])
    in_planes = core.bits > 1 and rng.random() < 0.2 and (core.unsigned or not encoded)
    # Without an encode the codes are drawn at random, which reaches all of them.
    encoded = encoded or (rng.random() < 0.5 and grain != "act_order" and (core.unsigned or not in_planes))
    subscripts = {
        "tensor": "",
        "row": "[n]",
        "column": "[k]",
        "group": f"[n, k // {group}]",
        "group_major": f"[k // {group}, n]",
        "block": f"[n // {rng.choice([8, 32, 128])}, k // {group}]",
        "swizzled": f"[n // 128, k // {4 * group}, n % 32, n % 128 // 32, k // {group} % 4]",
        "flat": f"[(n * K + k) // {group}]",
        "act_order": "[order, n]",
        "struct": "",
    }[grain]

    scale_type = rng.choice(["float16", "float16", "bfloat16", "float32", "float8_e8m0fnu", "float8_e4m3fn", "uint6"])
    nested = scale_type in ("float8_e4m3fn", "uint6")
    zero = rng.choice(["middle", "point", "point", "bias"] if core.unsigned else ["none"] * 5 + ["bias"])
    shared = [("s", scale_type)]
    shared += {"point": [("z", core.type)], "bias": [("b", rng.choice(["float16", "float32"]))]}.get(zero, [])
    low_bits = rng.randint(1, core.bits - 1) if in_planes else 0
    cores = [("hi", f"uint{core.bits - low_bits}"), ("lo", f"uint{low_bits}")] if in_planes else [("q", core.type)]

    fields = [f"order: int32[k] < cdiv(K, {group})"] if grain == "act_order" else []
    spare = 0
    if grain == "struct":
        struct, spare = _struct(rng, group, shared, cores, core.bits)
        fields.append(struct)
    else:
        fields += [f"{field}: {element}{_storage(rng)}" for field, element in cores]
        for field, element in shared:
            packed = field == "z" and subscripts and rng.random() < 0.5
            fields.append(f"{field}: {element}{subscripts}{' in int32' if packed else ''}")
    if nested:
        by_row = grain in ("row", "group", "group_major", "swizzled", "struct") and rng.random() < 0.5
        fields.append(f"g: float32{'[n]' if by_row else ''}")

    value = f"({1 << low_bits} * hi + lo)" if in_planes else "q"
    value = f"bitcast({core.type}, {value})" if in_planes and not core.unsigned else value
    scale = "(s * g)" if nested else "s"
    decode = {
        "none": f"{value} * {scale}",
        "middle": f"({value} - {1 << core.bits - 1}) * {scale}",
        "point": f"({value} - z) * {scale}",
        "bias": f"{value} * {scale} + b",
    }[zero]
    lines = [*fields, f"decode {decode}"]
    if encoded:
        steps = _encode(core, scale_type, nested, zero, low_bits) + ["spare = 0"] * bool(spare)
        lines.append(f"encode v {{ {'; '.join(steps)} }}")
    return "\n  ".join([f"format {name}[n, k] {{", *lines]) + "\n}"


def draw_lookup_format(rng, name):
    """A format whose fields are looked up by other fields, and whose decode mixes them freely."""
    group = rng.choice(GROUPS)
    fields = [f"q: uint{rng.choice([1, 2, 2, 3, 4, 4, 8])}{_storage(rng)}"]
    indices, integers, reals = ["q"], ["q"], []
    if rng.random() < 0.6:
        shape = rng.choice(["n, k", "n, k // 4", f"n, k // {group}", f"k // {group}", "n", "k"])
        fields.append(rng.choice([f"e: uint{rng.randint(1, 4)}[{shape}]", f"e: int16[{shape}] < {rng.randint(1, 9)}"]))
        indices.append("e")
    for table in ("c", "d", "t")[: rng.randint(1, 3)]:
        index, other = rng.choice(indices), rng.choice(indices)
        outer = rng.choice(["", "", "n, ", "n // 16, ", f"k // {group}, ", f"n, k // {group}, "])
        inner = rng.choice([index] * 3 + [f"{index}, k % 4", f"{index} % 2, {other} // 2", f"{index} + {other}"])
        element = rng.choice(["uint2", "uint4", "int4", "int8", "float16", "bfloat16", "float8_e4m3fn", "float32"])
        fields.append(f"{table}: {element}[{outer}{inner}]")
        (integers if "int" in element else reals).append(table)
        if element.startswith("uint"):
            indices.append(table)

    def value(depth):
        if not depth:
            return rng.choice([*integers, *reals, *indices, table, table, rng.choice(["0", "1", "0.5"])])
        forms = [
            "({} * {})",
            "({} + {})",
            "({} - {})",
            "max({}, {})",
            "where({2}, {0}, {1})",
            "where({2} > 1, {0}, {1})",
        ]
        return rng.choice(forms).format(value(rng.randrange(depth)), value(rng.randrange(depth)), rng.choice(indices))

    decode = value(rng.randint(0, 3))
    if scale := rng.choice(["", "[n]", f"[n, k // {group}]", f"[n, k // {group}]", f"[{rng.choice(indices)}]"]):
        fields.append(f"s: {rng.choice(['float16', 'float8_e8m0fnu', 'float8_e4m3fn'])}{scale}")
        decode += " * " + rng.choice(["s", "s", f"where(s > 0, s, {rng.choice([*indices, table])})"])
    return "\n  ".join([f"format {name}[n, k] {{", *fields, f"decode {decode}"]) + "\n}"


def _storage(rng):
    order = rng.choice(_ORDERS)
    word = rng.choice(["", "", " in uint8", " in int16", " in int32", " in uint32"])
    return f"[{order}]{word}{' along 0' if word and order.count(',') == 1 and rng.random() < 0.4 else ''}"


def _struct(rng, group, shared, cores, bits):
    """Wide members come first, so that they start on a byte; a spare member fills the last byte."""
    widths = {"uint6": 6, "float8_e8m0fnu": 8, "float8_e4m3fn": 8, "float16": 16, "bfloat16": 16, "float32": 32}
    shared = sorted(shared, key=lambda member: -widths.get(member[1], bits))
    members = [f"{field}: {element}" for field, element in shared]
    if spare := -sum(widths.get(element, bits) for _, element in shared) % 8:
        members.append(f"spare: uint{spare}")
    for field, element in cores:
        order = rng.choice([f"k % {group}", f"k % {group // 2}, k % {group} // {group // 2}"])
        members.append(f"{field}: {element}[{order}]")
    return f"blocks: struct[n, k // {group}] {{ {'; '.join(members)} }}", spare


def _encode(core, scale_type, nested, zero, low_bits):
    reach = f"max(maxof({core.type}), 1)"
    if core.unsigned:
        reach = f"({reach} / 2)"
    steps = [f"g = max[g](abs(v)) / {reach} / maxof({scale_type})"] if nested else []
    step = f"max[s](abs(v)) / {reach}"
    if scale_type == "float8_e8m0fnu":
        steps.append(f"s = exp2(exponent({step}) + 1)")
    else:
        steps.append(f"s = {step} / g" if nested else f"s = {step}")
    scale = "(s * g)" if nested else "s"
    steps += {
        "point": [f"z = -min[z](v) / {scale}"],
        "bias": ["b = min[b](v)" if core.unsigned else "b = mean[b](v)"],
    }.get(zero, [])
    code = {
        "none": f"v / {scale}",
        "middle": f"v / {scale} + {1 << core.bits - 1}",
        "point": f"round(v / {scale}) + z",
        "bias": f"(v - b) / {scale}",
    }[zero]
    if not low_bits:
        return [*steps, f"q = {code}"]
    return [*steps, f"let code = {core.type}({code})", f"hi = code // {1 << low_bits}", f"lo = code % {1 << low_bits}"]
