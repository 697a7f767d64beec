"""The textbook three-layer defence: validation, RedisBloom, null sentinels (Flask)."""

import json
import os
import threading
from typing import Any

import pymysql
import redis
from flask import Flask
from flask.typing import ResponseReturnValue

EMPTY, EMPTY_TTL, ROW_TTL, MAX_ID = b"@@EMPTY@@", 120, 3600, 10_000_000_000

app = Flask(__name__)
cache = redis.Redis(
    host="127.0.0.1", port=int(os.environ["REDIS_PORT"]), password=os.environ["REDIS_PASSWORD"]
)
local = threading.local()


def select_user(user_id: int) -> Any:
    if not hasattr(local, "db"):
        local.db = pymysql.connect(
            host="127.0.0.1",
            port=int(os.environ["MYSQL_PORT"]),
            user="root",
            database=os.environ["MYSQL_DATABASE"],
            autocommit=True,
            cursorclass=pymysql.cursors.DictCursor,
        )
    with local.db.cursor() as cursor:
        cursor.execute("SELECT id, name, email FROM users WHERE id = %s", (user_id,))
        return cursor.fetchone()


@app.get("/users/<int:user_id>")
def get_user(user_id: int) -> ResponseReturnValue:
    if not 0 < user_id <= MAX_ID:
        return {"error": "invalid id"}, 400
    if not cache.execute_command("BF.EXISTS", "bf:user_ids", user_id):
        return {"error": "not found"}, 404
    key = f"user:{user_id}"
    body = cache.get(key)
    if body is None:
        row = select_user(user_id)
        body = json.dumps(row).encode() if row else EMPTY
        cache.setex(key, ROW_TTL if row else EMPTY_TTL, body)
    if body == EMPTY:
        return {"error": "not found"}, 404
    return body, 200, {"content-type": "application/json"}
