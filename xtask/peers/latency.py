"""Times one thread's lookups of absent ids, and prints the median seconds of each method as JSON.

Arguments: the ports of MySQL, the Redis-protocol listener and the internal listener, and the token.
"""

import http.client
import json
import random
import statistics
import sys
import time

import pymysql
import redis

ROUND_COUNT = 20
LOOKUPS_PER_ROUND = 200

mysql_port, resp_port, http_port = map(int, sys.argv[1:4])
token = sys.argv[4]
database = pymysql.connect(host="127.0.0.1", port=mysql_port, user="root", database="app", autocommit=True)
resp_client = redis.Redis(host="127.0.0.1", port=resp_port, password=token)
http_client = http.client.HTTPConnection("127.0.0.1", http_port)


def find_by_select(user_id: int) -> bool:
    with database.cursor() as cursor:
        cursor.execute("SELECT id, name, email FROM users WHERE id = %s", (user_id,))
        return cursor.fetchone() is not None


def find_by_resp(user_id: int) -> bool:
    return resp_client.get(f"user:{user_id}") != b"@@EMPTY@@"


def find_by_http(user_id: int) -> bool:
    http_client.request("GET", f"/users/{user_id}", headers={"Authorization": f"Bearer {token}"})
    response = http_client.getresponse()
    response.read()
    return response.status != 404


methods = {"select": find_by_select, "resp": find_by_resp, "http": find_by_http}
latencies: dict[str, list[float]] = {name: [] for name in methods}
random.seed(1)
for _ in range(ROUND_COUNT):
    for name, find in methods.items():
        for user_id in random.sample(range(10**7, 10**10), LOOKUPS_PER_ROUND):
            started_at = time.perf_counter()
            is_found = find(user_id)
            latencies[name].append(time.perf_counter() - started_at)
            assert not is_found, (name, user_id)
print(json.dumps({name: statistics.median(values) for name, values in latencies.items()}))
