"""`sql(text)`: whether a query only reads, and which tables it names. The database's dialect is not known."""

import functools
import logging
import re

import sqlglot
from sqlglot import exp

from tooling.core.jsontext import Json

MAX_CHARACTERS = 20_000

# sqlglot logs the text of a statement that it does not know, and that text may hold a secret.
logging.getLogger("sqlglot").disabled = True

_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*+|/\*.*?\*/)|(?P<quoted>'(?:[^']|'')*+'|"(?:[^"]|"")*+"|`[^`]*+`)|['"`]|/\*""", re.DOTALL
)
# Each is a comment, a quote or an escape in some databases and not in others.
_DISPUTED_COMMENT = re.compile(r"^--(?!\s|-*\s*$)|^--.*?[\r\v\f\x85\u2028\u2029].|^/\*(?:M?!|.*/\*)", re.DOTALL)
_DISPUTED_QUOTED = re.compile(r"""^(['"])(?:\1\1[^'"]|.*(?<!\\)(?:\\\\)*+\\\1)|^`.*[^\w .$`-]""", re.DOTALL)
_DISPUTED_CODE = re.compile(r"#(?!>)|\$\w*+\$|//|[\\{]|\b[nN]?[qQ]'|[uU]&['\"]|(?:[$@]|(?<!:):)\w++(?:::\w*+)*+\(")
_WORD_AFTER_NUMBER = re.compile(r"(?<![\w.])\.?\d[\d.]*+(?!e[+-]?\d+\b|x[\da-f]+\b)[a-z]", re.IGNORECASE)  # 1DELETE
_EXPLAIN = re.compile(
    r"\s*EXPLAIN\b(?:\s*\((?!\s*(?:SELECT|WITH|VALUES)\b)[\w\s,]*\)|\s+(?:ANALY[SZ]E|VERBOSE|QUERY\s+PLAN|FORMAT\s*=\s*\w+)\b)*",
    re.IGNORECASE,
)
# SQL Server needs no semicolon between statements, and sqlglot may take the second one's first word for an alias.
_STATEMENT_WORD = re.compile(
    r"(?<![\w@])(?<![^\W\d]\.)(?:DELETE|UPDATE|MERGE|DROP|ALTER|CREATE|GRANT|REVOKE|DENY|EXEC|EXECUTE|KILL|SHUTDOWN|DBCC"
    r"|RECONFIGURE|CHECKPOINT|COMMIT|ROLLBACK|WAITFOR|REVERT|SETUSER|INTO|NEXTVAL|UPDLOCK|XLOCK|TABLOCKX?|HOLDLOCK"
    r"|USE(?!\s+(?:INDEX|KEY))|(?:INSERT|TRUNCATE)(?!\s*\())\b|\.NEXTVAL\b|:=",
    re.IGNORECASE,
)
_QUERIES = (exp.Select, exp.SetOperation, exp.Subquery, exp.Values)
_CHANGES = (exp.DML, exp.DDL, exp.Drop, exp.Alter, exp.TruncateTable)
_NOT_READS = (*_CHANGES, exp.Command, exp.Into, exp.Lock, exp.NextValueFor)
# sqlglot has a class for each function that it knows. These reach files, other services or a query in a string.
_REACHES_OUT = re.compile(
    r"Read[A-Z]|AI[A-Z]|ML[A-Z]|Generate(?:Text|Embedding|Table|Bool|Int|Double)|Predict|ToFile|Dynamic"
)
# Common functions that only compute, and that sqlglot has no class for in some dialect.
_PURE_FUNCTION = re.compile(
    r"age|now|getdate|getutcdate|sysdate|curdate|curtime|clock_timestamp|date|time|datetime|julianday|strftime|unixepoch"
    r"|unix_timestamp|from_unixtime|date_format|date_part|datepart|dateadd|timezone|make_(?:date|time|timestamp|interval)"
    r"|to_(?:char|date|number|timestamp|jsonb?|tsvector|tsquery)|(?:plain|phrase|websearch_)to_tsquery|ts_rank|row_to_json"
    r"|jsonb?_(?:agg|array|array_elements(?:_text)?|array_length|build_array|build_object|each(?:_text)?|extract_path"
    r"(?:_text)?|group_array|group_object|length|object_agg|object_keys|pretty|tree|typeof|unquote|valid|contains)"
    r"|regexp_(?:match|matches|split_to_array|split_to_table)|array_(?:length|lower|upper|position|to_json)|cardinality"
    r"|btrim|octet_length|printf|total|every|isnull|field|find_in_set|row|any|all|version|pg_typeof|pg_size_pretty"
    r"|pg_(?:database|indexes|relation|table|total_relation)_size"
)


@functools.lru_cache(maxsize=8)  # Several rules read the same call.
def sql(text: str) -> Json:
    """Return `{read_only, tables}`, without `tables` if they cannot be known. Raise if the text cannot be read."""
    if len(text) > MAX_CHARACTERS or "\0" in text:
        raise ValueError("it is too long, or has a NUL")
    code = _code(text)
    explain = _EXPLAIN.match(code)
    start = explain.end() if explain else 0
    statements = _parse(text[start:], code)
    nodes = [node for statement in statements for node in statement.walk()]
    is_query = len(statements) == 1 and isinstance(statements[0], _QUERIES)
    writes = _STATEMENT_WORD.search(code) or "ANALY" in code[:start].upper() or any(map(_may_write, nodes))
    answer: Json = {"read_only": is_query and not writes}
    are_parsed = all(isinstance(statement, _QUERIES + _CHANGES) for statement in statements)
    # sqlglot does not know `TABLE name` as a query.
    has_other_query = re.search(r"(?:\(|\b(?:UNION|ALL|EXCEPT|INTERSECT|AS))\s*TABLE\b(?!\s*\()", code, re.IGNORECASE)
    if are_parsed and not has_other_query and not any(map(_hides_tables, nodes)):
        answer["tables"] = sorted({name for node in nodes if (name := _table_name(node))})
    return answer


def _code(text: str) -> str:
    """Return the text with its comments and quoted text blank. Raise if databases would differ on where they are."""
    parts, end, in_brackets = [], 0, False
    for found in _TOKEN.finditer(text):
        before, token = text[end : found.start()], found[0]
        if "[" in before or "]" in before:
            in_brackets = before.rfind("[") > before.rfind("]")
        disputed = _DISPUTED_COMMENT if found["comment"] else _DISPUTED_QUOTED
        # To SQLite and SQL Server [...] is a name, and to MySQL the rest of a line is a comment after #.
        ends_early = (in_brackets and "]" in token) or ("\n" in token and "#>" in text)
        if not found.lastgroup or disputed.search(token) or ends_early:
            raise ValueError("databases disagree about where a comment or a quote ends")
        parts += [before, " " * len(token) if found["comment"] else token[0] + " " * (len(token) - 2) + token[0]]
        end = found.end()
    code = "".join([*parts, text[end:]])
    if _DISPUTED_CODE.search(code) or _WORD_AFTER_NUMBER.search(code):
        raise ValueError("databases disagree about how to split it into words")
    return code


def _parse(text: str, code: str) -> list[exp.Expr]:
    """Return the statements, as the first dialect that can parse them reads them."""
    # A dialect in which [...] is a name would not see a call in a subscript.
    has_plain_brackets = not re.search(r"\[(?![\w ]*+\])", code)
    # sqlglot backtracks: 18 joins with no ON would take seconds, and each further one doubles that.
    max_nodes = min(20_000, 1000 + 4 * len(text))
    for dialect in ("postgres", "mysql", *(("sqlite", "tsql") if has_plain_brackets else ())):
        try:
            parsed = sqlglot.parse(text, dialect, max_nodes=max_nodes)
        except Exception:  # Its errors quote the query, and CEL logs the error that it is given.
            continue
        if statements := [each for each in parsed if each and not isinstance(each, exp.Semicolon)]:
            return statements
    raise ValueError("it cannot be parsed")


def _may_write(node: exp.Expr) -> bool:
    if not isinstance(node, exp.Func) or isinstance(node, _NOT_READS):
        return isinstance(node, _NOT_READS)
    parent = node.parent
    in_schema = (isinstance(parent, exp.Dot) and node is parent.expression) or (
        isinstance(parent, exp.Table) and parent.db
    )
    if isinstance(node, exp.Anonymous | exp.AnonymousAggFunc):
        return bool(in_schema) or not _PURE_FUNCTION.fullmatch(node.name.lower())
    return bool(in_schema or _REACHES_OUT.match(type(node).__name__))


def _hides_tables(node: exp.Expr) -> bool:
    return isinstance(node, exp.Command) or (isinstance(node.parent, exp.Table) and _may_write(node))


def _table_name(node: exp.Expr) -> str:
    """Return the table that this node names, or "" if it names none."""
    if isinstance(node, exp.In) and isinstance(name := node.args.get("field"), exp.Column):  # SQLite's `a IN name`
        return ".".join(part.name for part in name.parts).lower()
    if not isinstance(node, exp.Table) or not node.name or isinstance(node.this, exp.Func) or _is_cte(node):
        return ""
    return ".".join(part.name for part in node.parts).lower()


def _is_cte(table: exp.Table) -> bool:
    """Return whether the name means a common table expression here. What a statement changes never does."""
    is_target = isinstance(table.parent, (*_CHANGES, exp.Schema, exp.Into)) and table.arg_key != "using"
    if table.db or is_target:
        return False
    node: exp.Expr = table
    while parent := node.parent:
        if isinstance(parent, exp.With):  # Inside one, only earlier ones are visible, and itself if it is recursive.
            visible = parent.expressions[: (node.index or 0) + bool(parent.args.get("recursive"))]
        else:
            clause = parent.args.get("with_")
            visible = clause.expressions if clause and clause is not node else []
        # Databases fold case differently, so a name written in another way may be the table's.
        if any(cte.args["alias"].this.sql() == table.this.sql() for cte in visible):
            return True
        node = parent
    return False
