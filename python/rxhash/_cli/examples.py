"""Lays out the examples that end each command's help."""


def examples(*pairs: tuple[str, str]) -> str:
    """The epilog for pairs of a purpose and a command line. A newline in a command continues it."""
    lines = ["\b", "Examples:"]  # click does not rewrap a paragraph that starts with \b.
    for purpose, command in pairs:
        lines += [f"  # {purpose}", "  " + command.replace("\n", " \\\n      ")]
    return "\n".join(lines)
