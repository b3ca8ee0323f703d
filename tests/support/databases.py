"""A database for each test home: SQLite, or PostgreSQL where TOOLCRIB_TEST_POSTGRES gives a server's URL."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

POSTGRES = os.environ.get("TOOLCRIB_TEST_POSTGRES", "")


def new_postgres_database(server):
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server.rpartition('/')[0]}/{name}"


def new_home(home):
    """The variables that select its database."""
    return {"TOOLCRIB_DATABASE_URL": new_postgres_database(POSTGRES)} if POSTGRES else {}


def start_hand(env):
    command = [sys.executable, "-P", str(Path(__file__).with_name("hand.py"))]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(hand, expression):
    print(json.dumps(expression), file=hand.stdin, flush=True)
    answer = json.loads(hand.stdout.readline())
    assert "error" not in answer, answer["error"]
    return answer["value"]
