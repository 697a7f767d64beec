"""Checks redis-py against the listener at NULLGATE_URL, where users 1 to 200 exist except 150."""

import json
import os
from typing import Any

import redis


def check_client(client: Any) -> None:
    assert client.ping()
    assert json.loads(client.get("user:1")) == {"id": 1, "name": "user 1", "email": "user1@example.com"}
    assert client.mget("user:150", "user:999") == [b"@@EMPTY@@"] * 2
    assert client.exists("user:1", "user:150", "user:2") == 2
    assert client.delete("user:1") == 1

    bloom = client.bf()
    assert bloom.reserve("bf:user_ids", 0.01, 1000)
    assert bloom.add("bf:user_ids", 150)
    assert bloom.madd("bf:user_ids", 150, 999) == [1, 1]
    assert bloom.insert("bf:user_ids", [150], capacity=10) == [1]
    assert bloom.mexists("bf:user_ids", 1, 150) == [1, 0]
    assert not client.cf().exists("bf:user_ids", 150)

    for is_transaction in (True, False):
        pipeline = client.pipeline(transaction=is_transaction)
        for user_id in range(1, 20_001):
            pipeline.execute_command("BF.EXISTS", "bf:user_ids", user_id)
        assert all(pipeline.execute()[:149])

    try:
        client.set("user:1", "{}")
    except redis.ResponseError as error:
        assert "does not support 'SET'" in str(error)
    else:
        raise AssertionError("SET succeeded")


for options in ({}, {"protocol": 2, "db": 1, "client_name": "test"}):
    check_client(redis.Redis.from_url(os.environ["NULLGATE_URL"], **options))
print("passed")
