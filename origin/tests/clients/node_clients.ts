// Checks node-redis and ioredis against the listener at NULLGATE_URL, where users 1 to 200 exist except 150.

import assert from "node:assert/strict";
import { Redis } from "ioredis";
import { createClient } from "redis";

const url = process.env.NULLGATE_URL ?? "";
const ROW = '{"id":1,"name":"user 1","email":"user1@example.com"}';

// Each client reports a refused part of its handshake as an `error` event.
for (const RESP of [2, 3] as const) {
  const client = await createClient({ url, RESP }).on("error", assert.ifError).connect();
  assert.equal(await client.get("user:1"), ROW);
  assert.deepEqual(await client.bf.mExists("bf:user_ids", ["1", "150"]), [true, false]);
  const concurrent = [client.bf.exists("bf:user_ids", "150"), client.exists("user:2"), client.del("user:2")];
  assert.deepEqual(await Promise.all(concurrent), [false, 1, 1]);
  assert.deepEqual(await client.multi().get("user:1").get("user:150").exec(), [ROW, "@@EMPTY@@"]);
  await assert.rejects(client.get("post:1"), /no resource/);
  await client.close();
}

const client = new Redis(url).on("error", assert.ifError);
assert.deepEqual(await client.mget("user:1", "user:150"), [ROW, "@@EMPTY@@"]);
assert.ok(await client.call("BF.EXISTS", "bf:user_ids", 1));
assert.ok(!(await client.call("BF.EXISTS", "bf:user_ids", 150)));
for (const batch of [client.pipeline(), client.multi()]) {
  assert.deepEqual(await batch.get("user:1").exists("user:150").exec(), [
    [null, ROW],
    [null, 0],
  ]);
}
await assert.rejects(client.set("user:1", "{}"), /does not support/);
assert.equal(await client.quit(), "OK");
console.log("passed");
