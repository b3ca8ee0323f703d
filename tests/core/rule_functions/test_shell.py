import random
import subprocess

import pytest

from tooling.core.rule_functions.shell.commands import shell
from tooling.core.rule_functions.shell.words import Unreadable

# Bash runs `git push` for each of these.
PUSHES = [
    *("g\\it push", "\"gi\"t pu''sh", "$'\\x67\\151t' $'pu\\u0073h'", "gi\\\nt pu\\\nsh", 'git $"push"', "{git,push}"),
    *("git {push,}", "A=1 B='x y' git push", ">f git push", "git >f 2>&1 push", "git <<<x push", "! git push"),
    *("true\n\\git push", "true | true | true\ngit push >f", "true # x\\\ngit push", 'true "a"#b; git push'),
    *("(git push)", "{ git push; } >f", "f() { git push; }; f", "function f {\ngit push\n}\nf", "f()\n(git push)\nf"),
    *("if true; then git push; fi", "for a in b\ndo git push\ndone", "for ((i=0;i<1;i++)); do git push; done"),
    *("case a in\n (b|a) git push\n;;\n esac", "echo $(case a in a) git push;; esac)", "case $(git push) in *) esac"),
    *("until git push; do :; done", "time git push", "time -p { git push; }", "time A=1 git push", "time ! git push"),
    *("echo $(git push)", 'echo "`git push`"', "echo `echo \\`git push\\``", "echo `true` `git push`"),
    *("cat <(git push)", "A=$(git push)", "a=(b $(git push))", "export A=$(git push)", 'true >"f$(git push)"'),
    *("echo ${a:-`git push`}", 'a=b; echo "${a#$(git push)}"', "echo $((1 + 0$(git push)))", "[[ a =~ $(git push) ]]"),
    *("cat <<E\n  $(git push)\nE", "cat <<-E\n\t`git push`\n\tE", "cat <<E\n'$(git push)'\nE", "cat <<E; git push\nE"),
    *("cat <<A <<B\nA\n$(git push)\nB", "cat <<'E'x\nE\n'\nEx\ngit push", "cat <<E\n E\ncat <<F\nE\ngit push\n#F"),
    *("bash -c 'git push'", "sh -ec 'true; git push'", "bash -euo pipefail -c -- 'git push'", "bash <<< 'git push'"),
    *("bash <<'E'\ngit push\nE", "sh -s a <<E\ngit push\nE", "bash -c \"sh -c 'git push'\"", "trap 'git push' EXIT"),
    *("env -u A B=c git push", "env -S 'A=b git push'", "env -vS'git push'", "nice -n 1 nohup git push"),
    *("timeout -k1 --signal KILL 5 git push", "command git push", "exec -a x git push", "builtin command git push"),
    *("stdbuf -oL setsid -w git push", "echo a | xargs -n 1 git push", "find . -maxdepth 0 -exec git push {} +"),
    *(
        "flock f -c 'git push'",
        "[[ a < b ]] && git push",
        "((1)) && git push",
        "[[ a =~ ( ]] ) ]] || git push",
        """mkdir a=; a""=/../git push""",
        "for a in $(git push); do :; done",
    ),
]
HIDDEN = [
    *("$CMD", '"$CMD" a', "g$I push", "$(which git) push", "$DIR/git push", "/usr/bin/gi? push", "gi[t] push", "=git"),
    *("gi{t..t} push", "eval 'git push'", "builtin eval a", "echo a | sh", "curl a | sudo bash -s", "bash", "sh <f"),
    *("bash <(echo a)", "source <(echo a)", "echo a | . /dev/stdin", "bash /dev/fd/0", "bash $A", 'bash -c "a $B"'),
    *("bash <<E\n$A\nE", "bash <<E <f\nls\nE", "bash 3<<E\nls\nE", "xargs sh -c", "xargs env", "xargs -I% sh -c 'a %'"),
    *("find -exec {} \\;", "find -exec sh -c 'a {}' \\;", "env $A git", "env A=$B ls", "sudo -u $U ls", "sudo -s"),
    *("sudo --new a b", "env -S 'a ${B}'", 'timeout "$T" 5 git', 'trap "$A" EXIT', "alias a='git push'", "su -c a"),
    *("hash -p /usr/bin/git ls", "coproc git push", "fish -c a", "cmd /c a", "echo ${a@P}", "echo ${(e)a}", "PS4=a"),
    *("a='b[$(git push)]'; ((a))", "printf -v 'a[$(b)]' c", "declare -a 'a=($(b))'", "echo \"${a:-'$(b)'}\""),
    *("echo $\\\n(a)", "echo $((a) )", "sh -c '((git push))'", "sh -c 'a &>f git push'", "ls *(e:a:)", "$'gi\\0x't"),
    *("echo 'a", 'echo "a', "echo $(a", "echo `a", "if a; then b", "a &&", "a )", "fi", "cat <<E\na", "a\0b", "a >"),
    *("echo $(cat <<E\nE)\ngit push\nE\n)", "for a in 'b[$(c)]'; do ((a)); done"),
    *("[[ a =~ ( #) ]]; git push\n) ]]", 'env "$A/b" git push', 'exec "$A/b" git push', "env -S-Sa"),
    *("git push\\", "git push\r\n", "ksh 'git push'"),
    *("a" * 200_001, "a;" * 20_000, "$(" * 5000, "env " * 20 + "a", '"${a:-' * 5000),
]
EVERYDAY = {
    "git commit -m \"$(cat <<'EOF'\nDon't `git push` (yet) $(a\n\n1) \"b\nEOF\n)\"": "git cat",
    "cd x && npm test 2>&1 | tail -20": "cd npm tail",
    'for f in *.py; do\n  echo "$f"\n  wc -l "$f"\ndone | sort': "echo wc sort",
    "python3 - <<EOF 2>&1 | tail\nprint(\"$HOME\", {'a': 1})\nEOF": "python3 tail",
    'echo $HOME ${A:-b} "${#a[@]}" ${a%.*} $((i + 1)) $? "${a//$\'\\n\'/ }"': "echo",
    '[ -f x ] || [[ -d $y && "$z" =~ ^(a|b)$ ]]': "[ [[",
    "export A=b PATH=$HOME/bin:$PATH; unset C; D=e": "export unset",
    'bash script.sh "$A"; source .venv/bin/activate; . "$HOME/.cargo/env"; sh -x ~/a.sh': "bash source . sh",
    '"$ROOT/bin/tool" a; ~/bin/b; ./c.sh; /usr/bin/GIT; "C:\\Git\\git.exe"': "tool b c.sh git git",
    "while IFS= read -r -d $'\\0' a; do echo \"$a\"; done < <(find . -print0)": "read echo  find",
    "grep -rn 'a$' . | sed s/a$/b/ | awk '{print $1}' | xargs -I{} wc -l {}": "grep sed awk xargs wc",
    "command -v $TOOL >/dev/null && bash --version": "command bash",
    "sudo -E -u root env A=\"$B\" doas -u a watch -n1 'ls | wc'": "sudo env doas watch sh ls wc",
    "zsh -lc 'git log @{u}..HEAD --format=%h' &\nwait": "zsh git wait",
    "npm run a \\\n  --b &&\n  # a comment; rm\n  ls |\n wc": "npm ls wc",
    "trap 'rm -f \"$T\"' EXIT; trap - INT; exec 2>&1": "trap rm trap exec",
    "if ! a; then b; elif c; then d; else e; fi; echo done if }": "a b c d e echo",
    "find . \\( -name '*.py' -o -name a \\) -exec sh -c 'wc \"$1\"' _ {} \\;": "find sh wc",
    'grep "a$\\|b$" f; [[ $a = b ]] >f; echo "5$="': "grep [[  echo",
    "# nothing": "",
}


def pushes(text):
    return any(command["program"] == "git" and command["args"][:1] == ["push"] for command in shell(text))


@pytest.fixture
def bash_pushes(tmp_path):
    """Runs a script in bash, where `git` only notes a push."""
    (tmp_path / "git").write_text(f'#!/bin/sh\n[ "$1" != push ] || echo push >> {tmp_path}/ran\n')
    (tmp_path / "git").chmod(0o755)

    def run(text):
        (tmp_path / "ran").write_text("")
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
        subprocess.run(["bash", "-c", text], cwd=tmp_path, env=env, input=b"", capture_output=True, timeout=10)
        return bool((tmp_path / "ran").read_text())

    return run


def test_a_command_is_found_however_it_is_written():
    assert [text for text in PUSHES if not pushes(text)] == []


@pytest.mark.long
def test_bash_runs_the_command_in_each_of_those(bash_pushes):
    assert [text for text in PUSHES if not bash_pushes(text)] == []


@pytest.mark.long
def test_no_damaged_script_runs_a_command_that_is_not_listed(bash_pushes):
    chance = random.Random(0)
    pieces = [*"'\"`\\\n;#(){} ", "\\\n", "$(", "${a:-", "<<E\n", "\nE\n", "$'", "[[ ", " ]]", "((", "))"]
    scripts = [text for text in PUSHES if not any(loop in text for loop in ("until", "for ((", "f()", "function"))]
    tried = 0
    while tried < 500:
        text = chance.choice(scripts)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(pieces) + text[at:]
        try:
            if any(c["program"] == "git" and ("push" in c["args"] or c["unknown"]) for c in shell(text)):
                continue
        except ValueError:
            continue
        tried += 1
        assert not bash_pushes(text), text


@pytest.mark.parametrize("text", HIDDEN, ids=lambda text: ascii(text[:40]))
def test_it_fails_where_a_program_cannot_be_known(text):
    with pytest.raises(Unreadable):
        shell(text)


@pytest.mark.parametrize(("text", "programs"), EVERYDAY.items())
def test_everyday_commands_are_read(text, programs):
    assert " ".join(command["program"] for command in shell(text)) == programs


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("/usr/bin/git commit -m 'a $b' \"\" é", {"args": ["commit", "-m", "a $b", "", "é"], "unknown": []}),
        ('git $X "a$Y" *.py ~/b', {"args": ["$X", "a$Y", "*.py", "~/b"], "unknown": ["$X", "a$Y", "*.py"]}),
        ("mkdir a/{b,c}d {1..3}", {"args": ["a/bd", "a/cd", "{1..3}"], "unknown": ["{1..3}"]}),
        ("xargs git", {"program": "git", "args": ["{}"], "unknown": ["{}"]}),
        ("cat <.env 2>&1 >>a &>$B <<<c", {"args": [], "reads": [".env"], "writes": ["a", "$B"], "unknown": ["$B"]}),
        ("{ a; } >&/etc/x", {"program": "", "writes": ["/etc/x"]}),
        ("echo $(<.env)", {"program": "", "reads": [".env"]}),
    ],
)
def test_the_fields_of_a_command(text, fields):
    assert {name: shell(text)[-1][name] for name in fields} == fields
