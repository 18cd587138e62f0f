"""Translates PTX into C, one statement for each instruction. An instruction that it doesn't know is an error."""

import re

PRELUDE = """
#include <stdint.h>
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef union { u64 bits; double value; } Double;
typedef union { u32 bits; float value; } Single;
void *checked(u64 address, u64 size);
static u32 permute(u64 bytes, u32 order) {
    if (order & 0x8888) __builtin_trap();  /* These bits would spread a byte's sign. */
    u32 word = 0;
    for (int at = 0; at < 4; at++) word |= (u32)(u8)(bytes >> 8 * (order >> 4 * at & 7)) << 8 * at;
    return word;
}
"""
#: The value of each instruction, from its operands. `T` is the unsigned type of its width `W`.
VALUES = {
    r"mov\.[bu]\d+|cvta\.to\.global\.u64": "{0}",
    r"add\.[su]\d+": "{0} + {1}",
    r"sub\.[su]\d+": "{0} - {1}",
    r"and\.(b\d+|pred)": "{0} & {1}",
    r"or\.(b\d+|pred)": "{0} | {1}",
    r"xor\.(b\d+|pred)": "{0} ^ {1}",
    r"not\.b\d+": "~{0}",
    r"mul\.lo\.[su]\d+": "{0} * {1}",
    r"mad\.lo\.[su]\d+": "{0} * {1} + {2}",
    r"min\.u\d+": "(T){0} < (T){1} ? {0} : {1}",
    r"shl\.b\d+": "(u32){1} < W ? (u64){0} << {1} : 0",
    r"shr\.u\d+": "(u32){1} < W ? (T){0} >> {1} : 0",
    r"shf\.l\.wrap\.b32": "((u64){1} << 32 | (u32){0}) << ({2} & 31) >> 32",
    r"prmt\.b32": "permute((u64){1} << 32 | (u32){0}, {2})",
    r"bfi\.b64": "{1} ^ ({1} ^ (u64){0} << {2}) & (1ull << {3}) - 1 << {2}",
    r"selp\.[bu]\d+": "{2} ? {0} : {1}",
    r"setp\.eq\.[bsu]\d+": "(T){0} == (T){1}",
    r"setp\.ne\.[bsu]\d+": "(T){0} != (T){1}",
    r"setp\.lt\.u\d+": "(T){0} < (T){1}",
    r"setp\.le\.u\d+": "(T){0} <= (T){1}",
    r"setp\.gt\.u\d+": "(T){0} > (T){1}",
    r"setp\.ge\.u\d+": "(T){0} >= (T){1}",
    r"ld\.param\.u\d+": "*parameters[{0}]",
    r"ld\.const\.u\d+": "*(T *)({0})",
    r"ld(\.global)?\.u\d+": "*(T *)checked({0}, W / 8)",
}
#: These give a value of another width than the one that their name ends with, or none.
STATEMENTS = {
    r"ret": "return",
    r"bra(\.uni)?": "goto {0}",
    r"st(\.global)?\.u\d+": "*(T *)checked({0}, W / 8) = {1}",
    r"ld(\.global)?\.v4\.u32": "quad = checked({4}, 16), {0} = quad[0], {1} = quad[1], {2} = quad[2], {3} = quad[3]",
    r"cvt\.(u32\.u64|u64\.u32)": "{0} = (u32){1}",
    r"mul\.wide\.u32": "{0} = (u64)(u32){1} * (u32){2}",
    r"cvt\.rn\.f32\.f64": "{0} = (Single){{.value = (Double){{{1}}}.value}}.bits",
    r"cvt\.f64\.f32": "{0} = (Double){{.value = (Single){{{1}}}.value}}.bits",
} | {
    name: "{0} = (T)(" + re.sub(r"\{(\d)", lambda at: f"{{{int(at[1]) + 1}", value) + ")"
    for name, value in VALUES.items()
}


def statement(line):
    condition, name, operands = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", line, re.DOTALL).groups()
    forms = [form for pattern, form in STATEMENTS.items() if re.fullmatch(pattern, name)]
    if not forms:
        raise NotImplementedError(line)
    width = re.search(r"\d*$", name)[0] or "8"
    form = re.sub(r"\bW\b", width, re.sub(r"\bT\b", f"u{width}", forms[0]))
    operands = re.sub(r"[][{}\s]|\w+_param_", "", operands).split(",")
    return f"if ({condition or 1}) {form.format(*operands)};"


def translated(ptx):
    """Each kernel becomes a function that runs one thread."""
    ptx = re.sub(r"//.*", "", ptx)
    lines = [PRELUDE]
    for name, values in re.findall(r"\.const .*? \.b8 (\w+)\[\d+\] = (\{.*?\})", ptx):
        lines.append(f"static const _Alignas(8) u8 {name}[] = {values};")
    for name, body in re.findall(r"\.entry (\w+)\(.*?\)\s*\{(.*?)\n\}", ptx, re.DOTALL):
        registers = ", ".join(sorted(set(re.findall(r"%([a-z]+\d+)", body))))
        lines.append(f"void {name}(u64 **parameters, u64 nctaid, u64 ntid, u64 ctaid, u64 tid) {{")
        lines.append(f"u32 *quad; u64 {registers};")
        for line in map(str.strip, re.sub(r"[%$]|\.x\b", "", body).replace(":", ":;").split(";")):
            if line and not line.startswith("."):
                lines.append(f"{line};" if line.endswith(":") else statement(line))
        lines.append("}")
    return "\n".join(lines)
