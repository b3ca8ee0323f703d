import pytest

from tooling.core.rule_functions.hosts import host
from tooling.core.rule_functions.paths import within
from tooling.core.rule_functions.queries import sql


def answer(function, *arguments):
    """Return the function's answer, or None if it fails."""
    try:
        return function(*arguments)
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("folder", "paths", "expected"),
    [
        ("/srv/repo/", ["/srv/repo", "/srv/repo/a/../b/", "//srv/./repo//a", "/../srv/repo/..a"], True),
        ("/srv/repo", ["/srv/repo2", "/srv/repo/../etc", "/srv", "/srv/Repo/a", "/"], False),
        ("/srv/repo", ["a", "", "~/a", "/srv/repo/a\0", "/srv/repo/..\\a", "C:\\srv\\repo", "file:///srv/repo"], None),
        ("/", ["/a", "/"], True),
        ("", ["/a"], None),
        ("C:\\Work", ["c:/work/a", "C:\\a\\..\\WORK"], True),
        ("C:\\Work", ["D:\\Work", "C:\\Work2", "C:\\Work\\..\\a", "\\\\c\\work"], False),
        ("C:\\Work", ["C:Work", "\\Work", "/c/Work", "C:\\Work\\.. \\a", "C:\\WORK~1", "\\\\?\\C:\\Work"], None),
        ("\\\\nas\\share", ["\\\\NAS\\share\\a"], True),
    ],
)
def test_within(folder, paths, expected):
    assert {path: answer(within, path, folder) for path in paths} == dict.fromkeys(paths, expected)


HOSTS = {
    "a.example": [
        *("https://a.example", "HTTP://A.Example.:80/b", "https://b.example:c@a.example/", "wss://%61.example"),
        *("https://a.example#@b.example", "https://a.example?@b.example", "https://\uff41\u3002example/a b\\c"),
    ],
    "xn--bcher-kva.example": ["https://bücher.example", "https://XN--bcher-kva.example"],
    "192.0.2.1": ["http://3221225985", "http://0xc0.0.513", "http://192.0.2.1.", "http://[::ffff:c000:201]"],
    "2001:db8::1": ["http://[2001:DB8:0::1]:8080/"],
    None: [
        *("https://a.example\\@b.example", "https://a@b@c.example", "https:/a.example", "https:///a.example", ""),
        *("a.example", "//a.example", "file:///a", " https://a.example", "https://a.exa\nmple", "https://faß.example"),
        *("http://0300.0.2.1", "http://192.0.2.256", "http://a.example:99999", "http://[fe80::1%25a]", "http://a..b"),
        *("http://{a,b}.example", "http://a.example%2f.b.example", "http://a.example;.b.example"),
    ],
}


@pytest.mark.parametrize(("expected", "urls"), HOSTS.items())
def test_host(expected, urls):
    assert {url: answer(host, url) for url in urls} == dict.fromkeys(urls, expected)


QUERIES = {
    True: [
        *("SELECT 1;", "select * from a; -- b", "(SELECT 1) UNION SELECT 2", "VALUES (1)", "EXPLAIN SELECT 1"),
        *("SELECT 'a; DELETE', 'it''s', '', \"update\", a.update FROM a", "SELECT `a b` FROM `c` LIMIT 1, 2"),
        *(
            "SELECT TOP 5 [a b] FROM [c]",
            "SELECT a #>> '{b}', c::numeric(5, 2), d[1] FROM e WHERE f ~ '\\d' AND g = $1",
        ),
        "SELECT count(*), now(), lower(a), coalesce(b, 0), date_trunc('day', c), rank() OVER (ORDER BY a) FROM d",
        *("/* a */ SELECT datetime('now'), jsonb_build_object('a', 1) -- b\r\n", "SELECT 1 WHERE a = ANY(ARRAY['b'])"),
    ],
    False: [
        *("DELETE FROM a", "WITH b AS (DELETE FROM a RETURNING *) SELECT * FROM b", "SELECT * INTO b FROM a"),
        *("SELECT 1; SELECT 2", "SELECT 1; DROP TABLE a", "SELECT * FROM a FOR UPDATE", "SELECT * FROM a FOR SHARE"),
        *("SELECT pg_sleep(1)", "SELECT nextval('a')", "SELECT setval('a', 1)", "SELECT mine()", "SELECT a.lower(b)"),
        *("SELECT * FROM dblink('a', 'b')", "SELECT load_extension('a')", "SELECT * FROM read_csv('a')"),
        *("EXPLAIN ANALYZE DELETE FROM a", "EXPLAIN (ANALYZE) SELECT 1", "PRAGMA user_version = 1", "CALL a()"),
        *("SELECT 1 DELETE FROM a", "SELECT 1 SHUTDOWN", "SELECT a.nextval FROM dual", "SELECT @a := 1", "SET a = 1"),
        *("SELECT * FROM a.lower(b)", "SELECT NEXT VALUE FOR a", "SELECT * FROM a LOCK IN SHARE MODE"),
    ],
    None: [
        *(
            "",
            "-- a",
            "SELECT FROM WHERE (",
            "SELECT 'a",
            "SELECT 1 /* a",
            "SELECT 1 FROM a" + " JOIN a" * 40,
            "SELECT 1DELETE FROM a",
            "SELECT 1 /*! ; DELETE FROM a */",
        ),
        *("SELECT 'a\\'; DELETE FROM a; -- '", "SELECT 'a\\''; DELETE FROM a; -- '", "SELECT 1 --1; DELETE FROM a"),
        *("SELECT 1 # '\n; DELETE FROM a -- '", "SELECT a #> '\n; DELETE FROM a -- '", "SELECT $$; DELETE FROM a; $$"),
        *("SELECT 1 /* /* */ ; DELETE FROM a -- */", "SELECT a['] ; DELETE FROM a -- ']", "SELECT `;DELETE FROM a;`"),
        *("SELECT 1 -- a\r; DELETE FROM a", "SELECT q'[']'; DELETE FROM a -- '", "SELECT " + "1," * 10_000 + "1"),
    ],
}


@pytest.mark.parametrize(("expected", "texts"), QUERIES.items())
def test_whether_a_query_only_reads(expected, texts):
    found = {text[:200]: (answer(sql, text) or {}).get("read_only") for text in texts}
    assert {text: value for text, value in found.items() if value is not expected} == {}


@pytest.mark.parametrize(
    ("text", "tables"),
    [
        ('SELECT * FROM A x JOIN b."C" ON true WHERE d IN (SELECT e FROM f)', "a b.c f"),
        ("WITH a AS (SELECT * FROM b), c AS (SELECT * FROM a) SELECT * FROM c, generate_series(1, 2)", "b"),
        ("WITH a AS (SELECT * FROM a) SELECT * FROM a", "a"),
        ("WITH RECURSIVE a AS (SELECT 1 UNION SELECT * FROM a) SELECT * FROM a", ""),
        ("SELECT * FROM (WITH a AS (SELECT 1) SELECT * FROM a) b, a", "a"),
        ('WITH "A" AS (SELECT 1) SELECT * FROM A', "a"),
        ("WITH a AS (SELECT 1) DELETE FROM a", "a"),
        ("INSERT INTO a (b) SELECT * FROM c; DROP TABLE d; UPDATE e SET f = 1; TRUNCATE g", "a c d e g"),
        ("SELECT 1 WHERE 'a' IN b", "b"),
        ("SELECT * FROM (TABLE a) b", None),
        ("CALL a()", None),
        ("SELECT * FROM identifier('a')", None),
    ],
)
def test_the_tables_of_a_query(text, tables):
    assert (answer(sql, text) or {}).get("tables") == (tables if tables is None else tables.split())


def test_a_query_reaches_no_log(caplog):
    assert sql("VACUUM hunter2") == {"read_only": False}
    assert "hunter2" not in caplog.text
