"""Tells which lines of the public surface the docs show to users."""

import re

FOR_CONTRIBUTORS = ("architecture.md", "development.md")


def _words_in_code(pages):
    code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`\n]+`", page, re.DOTALL))
    return set(re.findall(r"\w+", code))


def _words_of(line):
    """What a program must spell to use this line, such as a function and its argument."""
    if line.startswith("ckptd."):
        path, _, argument = re.sub(r"\(variadic.*| (=|is a) .*", "", line).partition("(")
        return [*path.split(".")[1:], *re.findall(r"\w+", argument)[-1:]]
    return re.findall(r"\w+", re.sub(r"^JSON \w+|^metric | (gauge|counter|histogram)$|\{\w+\}| \d+:.*", "", line))


def named(lines, pages):
    """The lines whose words are all in the pages' samples and code spans."""
    words = _words_in_code(pages)
    return {line for line in lines if words.issuperset(_words_of(line))}


def shown(lines, pages):
    """The docs send users to `--help`, `/openapi.json` and `/metrics`, so only the library has names they leave out."""
    return named(lines, pages) | {line for line in lines if not line.startswith("ckptd.")}
