import json
import os
import sys
from typing import Any

import redis

nullgate = redis.Redis.from_url(os.environ["NULLGATE_URL"], socket_connect_timeout=1, socket_timeout=5)


def get_user(user_id: str) -> Any:
    """Returns the row, or None if there is none. Raises RedisError if Nullgate can't tell."""
    row = nullgate.get(f"users:{user_id}")
    return None if row is None else json.loads(row)


def may_have_user(user_id: str) -> bool:
    """For code that runs its own SELECT. False only if there is no row."""
    try:
        return bool(nullgate.bf().exists("users", user_id))
    except redis.RedisError:
        return True


if __name__ == "__main__":
    print(json.dumps(may_have_user(sys.argv[1])), flush=True)
    print(json.dumps(get_user(sys.argv[1])))
