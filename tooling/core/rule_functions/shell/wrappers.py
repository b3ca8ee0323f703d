"""Find the command that a wrapper such as `env`, `sudo` or `xargs` starts."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from tooling.core.rule_functions.shell.syntax import check_assignment
from tooling.core.rule_functions.shell.words import MANY, ONE, Unreadable, Word

INPUT = "{}"  # stands for what xargs reads, as it does for what find finds


class Wrapper(NamedTuple):
    """A wrapper's options. One that is not listed might take a value, so the command could not be told from it."""

    options: str  # `x=` takes a value, and `x?` takes one only in the same word
    operands: int = 0  # before the command
    assigns: bool = False  # whether NAME=value may come before the command
    runs_nothing: str = ""  # options with which the remaining words are no command


WRAPPERS = {
    "arch": Wrapper(""),
    "builtin": Wrapper(""),
    "busybox": Wrapper("list"),
    "caffeinate": Wrapper("d i m s u t= w="),
    "chronic": Wrapper("e v"),
    "chroot": Wrapper("userspec= groups= skip-chdir", operands=1),
    "command": Wrapper("p", runs_nothing="v V"),
    "doas": Wrapper("n u= a=", runs_nothing="L"),
    "env": Wrapper(
        "i 0 v u= C= P= a= S= ignore-environment null debug unset= chdir= argv0= split-string=", assigns=True
    ),
    "exec": Wrapper("c l a="),
    "flock": Wrapper("s x e n o u F w= E= shared exclusive nonblock close unlock no-fork timeout= wait=", operands=1),
    "ionice": Wrapper("t c= n= ignore class= classdata=", runs_nothing="p P u"),
    "ltrace": Wrapper("c f S t T e= o= p= s="),
    "nice": Wrapper("n= adjustment= 0 1 2 3 4 5 6 7 8 9"),
    "nocorrect": Wrapper("", assigns=True),
    "noglob": Wrapper(""),
    "nohup": Wrapper(""),
    "setsid": Wrapper("c f w ctty fork wait"),
    "stdbuf": Wrapper("i= o= e= input= output= error="),
    "strace": Wrapper("c C f q r t T v x y e= o= p= s= P="),
    "sudo": Wrapper(
        "A B b E H k n N P S C= D= g= p= R= r= T= t= U= u= askpass background preserve-env? set-home non-interactive "
        "preserve-groups stdin close-from= chdir= group= prompt= chroot= role= command-timeout= type= user=",
        assigns=True,
        runs_nothing="l v V K list validate",
    ),
    "taskset": Wrapper("a c all-tasks cpu-list", operands=1, runs_nothing="p pid"),
    "time": Wrapper("p a v q l h f= o= portability append verbose quiet format= output=", assigns=True),
    "timeout": Wrapper("v f p k= s= verbose foreground preserve-status kill-after= signal=", operands=1),
    "unbuffer": Wrapper("p"),
    "watch": Wrapper(
        "b c C e g p t w x d? n= q= beep color errexit chgexit precise no-title exec differences? interval="
    ),
    "xargs": Wrapper(
        "0 o p r t x a= d= E= I= J= L= n= P= R= S= s= e? i? l? null open-tty interactive no-run-if-empty verbose exit "
        "show-limits arg-file= delimiter= max-args= max-procs= max-chars= eof? replace? max-lines?"
    ),
}
WRAPPERS |= {f"g{name}": WRAPPERS[name] for name in ("env", "nice", "nohup", "stdbuf", "time", "timeout")}  # Homebrew's
_MAX_LETTERS = 20  # of short options in one word
_SPLIT_STRING = ("S", "split-string")
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")


def wrapped(program: str, args: list[Word]) -> Iterable[list[Word]]:
    """Return the words of each command that this one starts."""
    if program in ("find", "gfind"):
        return (_find_action(args[at + 1 :]) for at, word in enumerate(args) if word.text in _FIND_ACTIONS)
    if program not in WRAPPERS:
        return []
    wrapper = WRAPPERS[program]
    options, rest = _read_options(wrapper, args)
    if options.keys() & {"help", "version", *wrapper.runs_nothing.split()}:
        return []
    if rest and not _starts_known(rest[0], 1):
        raise Unreadable("a wrapper's operand may be an option")
    for _ in range(wrapper.operands):
        _take_one(rest)
    while wrapper.assigns and rest and "=" in rest[0].text and _starts_known(rest[0], rest[0].text.index("=") + 1):
        check_assignment(_take_one(rest))
    if wrapper.assigns and rest and not rest[0].known:
        raise Unreadable("a wrapper's command may be an assignment")
    if program == "xargs":
        return [_with_input(rest or [Word.marked("echo")], options)]
    if program == "watch" and not options.keys() & {"x", "exec"}:
        script = Word.joined([part for word in rest for part in (word, Word.marked(" "))])
        return [[Word.marked("sh"), Word.marked("-c"), script]]
    if program == "flock" and rest and rest[0].text in ("-c", "--command"):
        return [[Word.marked("sh"), Word.marked("-c"), *rest[1:]]]
    if program == "chroot" and not rest:
        raise Unreadable("chroot starts a shell")
    return [rest] if rest else []


def _starts_known(word: Word, length: int) -> bool:
    return not {ONE, MANY} & set(word.shape[:length])


def _take_one(words: list[Word]) -> Word:
    """Remove and return the first word, which must stay one word for the command's place to be known."""
    if not words or words[0].splits:
        raise Unreadable("it is not clear where a wrapper's command starts")
    return words.pop(0)


def _read_options(wrapper: Wrapper, args: list[Word]) -> tuple[dict[str, Word], list[Word]]:
    """Return the leading options with their values, and the words after them."""
    listed = [*wrapper.options.split(), *wrapper.runs_nothing.split(), "help", "version"]
    kinds = {option.rstrip("=?"): option[-1] for option in listed}
    options: dict[str, Word] = {}
    rest = list(args)
    while rest and rest[0].text.startswith("-") and (word := _take_one(rest)).text != "--":
        is_long = word.text.startswith("--")
        names = [word.text[2:].partition("=")[0]] if is_long else list(word.text[1 : _MAX_LETTERS + 2])
        for position, name in enumerate(names):
            if name not in kinds or position == _MAX_LETTERS:
                raise Unreadable("a wrapper has an option that is not known")
            if name in options and name in _SPLIT_STRING and "split-string" in kinds:
                raise Unreadable("env has -S twice")
            value = options[name] = word.part(len(name) + 3 if is_long else position + 2)
            if kinds[name] == "=" and not value.text and not word.text.endswith("="):
                options[name] = _take_one(rest)
            elif kinds[name] == "=" and not is_long and not value.known:  # If it is empty, the next word is the value.
                raise Unreadable("it is not clear where a wrapper's command starts")
            if name in _SPLIT_STRING and "split-string" in kinds:
                rest[:0] = _split_string(options[name])
            if kinds[name] in "=?":
                break
    return options, rest


def _split_string(word: Word) -> list[Word]:
    """Split the value of `env -S`, unless it uses env's own escapes, variables or comments."""
    if not word.known or set(word.text) & set("\\$#\v\f") or len(word.text) > 1000:
        raise Unreadable("the string of env -S cannot be read")
    return [Word.marked(text) for text in shlex.split(word.text)]


def _with_input(words: list[Word], options: dict[str, Word]) -> list[Word]:
    """Return the command of xargs, with unknown words where its input goes."""
    markers = [options[name] for name in ("I", "J", "i", "replace") if name in options]
    for marker in markers:
        if not marker.known:
            raise Unreadable("it is not clear where xargs puts its input")
        words = [_mark_input(word, marker.text or INPUT) for word in words]
    # A later option that counts lines or arguments cancels the replacement.
    appends = not markers or options.keys() & {"J", "L", "l", "n", "max-lines", "max-args"}
    return [*words, Word.marked(INPUT, MANY)] if appends else words


def _find_action(words: list[Word]) -> list[Word]:
    command: list[Word] = []
    for word in words:
        if word.text == ";" or (word.text == "+" and command and command[-1].text == INPUT):
            break
        command.append(_mark_input(word, INPUT))
    return command


def _mark_input(word: Word, marker: str) -> Word:
    """Return the word with all from the marker on as unknown."""
    at = word.text.find(marker)
    if at < 0:
        return word
    return Word.joined([word.part(0, at), Word.marked(word.text[at:], MANY)])
