"""List every command that a shell script names, including those given to wrappers and to other shells."""

import functools
import posixpath
import re
from collections.abc import Iterator

from tooling.core.jsontext import Json
from tooling.core.rule_functions.shell import syntax, wrappers
from tooling.core.rule_functions.shell.syntax import Redirection, Simple
from tooling.core.rule_functions.shell.words import ONE, Budget, Unreadable, Word

_POSIX_SHELLS = {"sh", "dash", "ash", "posh", "yash"}
_SHELLS = {*_POSIX_SHELLS, "bash", "rbash", "zsh", "ksh", "mksh"}
_OTHER_SHELLS = {"fish", "csh", "tcsh", "nu", "pwsh", "powershell", "cmd"}
_SHELL_FLAGS = {"--login", "--noprofile", "--norc", "--no-rcs", "--posix", "--noediting", "--restricted", "--verbose"}
# These run text that we do not read: always, or with an argument that matches.
_RUNS_TEXT = {
    **dict.fromkeys(("eval", "coproc", "fc", "repeat", "emulate", "su", "runuser", "script", "parallel"), ""),
    **dict.fromkeys(("mapfile", "readarray"), r"-\w*C"),
    **dict.fromkeys(("compgen", "complete"), r"-\w*[CFW]"),
    "alias": r"[^=]*[=$`]",
    "hash": r"-\w*p|[^=]*[=$`]",
    "enable": r"-\w*f",
    "bind": r"-\w*x",
    "jobs": r"-\w*x",
}
_DECLARES = {"export", "declare", "typeset", "local", "readonly"}
_TAKES_NAMES = {"let", "read", "unset", "printf", "test", "[", "[[", "wait"}


@functools.lru_cache(maxsize=8)  # Several rules read the same call.
def shell(text: str) -> list[Json]:
    """Return each simple command as `{program, args, unknown, reads, writes}`, or raise Unreadable."""
    return list(_script(text, Budget(), posix=False))


def _script(text: str, budget: Budget, posix: bool) -> Iterator[Json]:
    for simple in syntax.simple_commands(text, budget, posix):
        # Braces in `[[ ... ]]` are not expanded.
        is_test = simple.words and simple.words[0].shape == "[["
        words: list[Word] = []
        for word in simple.words:
            words += (expanded := [word] if is_test else word.expand_braces())
            budget.spend(len(expanded) - 1)
        if words or simple.redirections:
            yield from _command(Simple(words, simple.redirections), budget, posix)


def _command(command: Simple, budget: Budget, posix: bool) -> Iterator[Json]:
    """Yield the command, and then those that it starts."""
    budget.spend(len(command.words) + len(command.redirections))
    program = _program(command.words[0]) if command.words else ""
    args = command.words[1:]
    _check_builtin(program, args)
    yield _entry(program, args, command.redirections)
    if program in _SHELLS:
        script = _shell_script(args, command.redirections)
        posix = program in _POSIX_SHELLS
        if program == "ksh" and not script:
            raise Unreadable("ksh runs a file's name as text if there is no such file")
    else:
        script = _trap_script(args) if program == "trap" else None
    if script and not script.known:
        raise Unreadable("a shell is given text that is not known")
    with budget:
        if script:
            yield from _script(script.text, budget, posix)
        for words in wrappers.wrapped(program, args):
            yield from _command(Simple(words, command.redirections), budget, posix)


def _program(word: Word) -> str:
    """Return the program's name with no folder, in lower case: macOS and Windows run `git` for `GIT`."""
    name = word.part(max(word.text.rfind("/"), word.text.rfind("\\")) + 1)
    is_odd = word.text.startswith(("-", "=")) or ("[" in word.shape and word.text not in ("[", "[["))
    if word.splits or not name.known or not name.text or is_odd or word.text in syntax.RESERVED_WORDS:
        raise Unreadable("a program is not known")
    return name.text.casefold().removesuffix(".exe")


def _entry(program: str, args: list[Word], redirections: list[Redirection]) -> Json:
    files = [each for each in redirections if _names_file(each)]
    return {
        "program": program,
        "args": [word.text for word in args],
        "unknown": [word.text for word in (*args, *(each.target for each in files)) if not word.known],
        "reads": [each.target.text for each in files if "<" in each.operator],
        "writes": [each.target.text for each in files if ">" in each.operator],
    }


def _names_file(redirection: Redirection) -> bool:
    copies = redirection.operator in ("<&", ">&") and re.fullmatch(r"[0-9]+-?|-", redirection.target.text)
    return not copies and not redirection.operator.startswith("<<")


def _check_builtin(program: str, args: list[Word]) -> None:
    """Raise if the command runs text that is not read here."""
    pattern = _RUNS_TEXT.get(program)
    if pattern == "" or (pattern and any(re.match(pattern, word.text) for word in args)):
        raise Unreadable(f"{program} runs text")
    if program in _DECLARES:
        for word in args:
            syntax.check_assignment(word)
            if re.match(r"[^=]*=\(.*(?:\$\(|`)", word.text, re.DOTALL) and word.known:
                raise Unreadable("a quoted array holds a command")
    elif program in _TAKES_NAMES and (program != "printf" or (args and args[0].text.startswith("-v"))):
        for word in args:
            syntax.check_subscript(word)
    elif program in ("source", "."):
        _check_script_file(args[1:] if args and args[0].text == "--" else args)
    elif program in _OTHER_SHELLS:
        if program in ("cmd", "powershell"):  # Their operands are commands.
            raise Unreadable(f"{program} has a syntax of its own")
        _check_script_file(args)


def _check_script_file(args: list[Word]) -> None:
    """Raise unless the first argument names an ordinary file, and so neither an option nor a stream."""
    path = args[0] if args else Word("", "")
    name = path.part(path.text.rfind("/") + 1)
    is_stream = re.fullmatch(r"std(?:in|out|err)|tty|\d*", name.text) or re.match(
        r"/+(?:proc/|dev/(?!shm/))", posixpath.normpath(path.text)
    )
    # `$HOME/.cargo/env` is common, and ends in a file's name whatever HOME is.
    is_plain = not path.part(5 if path.text.startswith("$HOME/") else 0).splits and ONE not in name.shape
    if is_stream or not is_plain or not name.known or path.text.startswith("-"):
        raise Unreadable("a shell reads commands from a stream, or from a file that is not known")


def _shell_script(args: list[Word], redirections: list[Redirection]) -> Word | None:
    """Return the script that a shell is given as text, or None if it runs a file."""
    rest, letters = list(args), ""
    while rest and rest[0].text.startswith(("-", "+")):
        option = rest.pop(0).text
        if option in ("--version", "--help"):
            return None
        if option in ("-", "--"):
            break
        if option in _SHELL_FLAGS:
            continue
        # Bash takes the next word for the value of -o, and zsh the rest of this one.
        if not re.fullmatch(r"[-+][A-NP-Za-np-z]*[oO]?", option):
            raise Unreadable("a shell has an option that is not known")
        letters += option
        if option[-1] in "oO" and not (rest and re.fullmatch(r"\w+", rest.pop(0).text)):
            raise Unreadable("a shell has an option that is not known")
    if "c" in letters:
        if not rest or "s" in letters:  # With both, dash runs the text and then its input.
            raise Unreadable("a shell is given text that is not known")
        return rest[0]
    if rest and "s" not in letters:
        _check_script_file(rest)
        return None
    inputs = [each for each in redirections if "<" in each.operator or each.descriptor.startswith("0")]
    if len(inputs) != 1 or not inputs[0].operator.startswith("<<") or inputs[0].descriptor not in ("", "0"):
        raise Unreadable("a shell reads commands from its input")
    return inputs[0].target


def _trap_script(args: list[Word]) -> Word | None:
    rest = args[1:] if args and args[0].text == "--" else args
    return rest[0] if rest and rest[0].text not in ("-", "-l", "-p") else None
