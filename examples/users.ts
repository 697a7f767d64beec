import { createClient } from "redis";

// Without the offline queue, a command fails at once while the client reconnects.
const nullgate = createClient({ url: process.env.NULLGATE_URL, disableOfflineQueue: true });
nullgate.on("error", (error) => console.error(error.message));

/** The client's own timeout ends once a command is sent, so this one covers the reply. */
async function withTimeout<T>(reply: Promise<T>): Promise<T> {
  const { promise: expiry, reject } = Promise.withResolvers<never>();
  using _timer = setTimeout(() => reject(new Error("no reply from Nullgate within 5 s")), 5000);
  return await Promise.race([reply, expiry]);
}

/** Resolves to the row, or null if there is none. Rejects if Nullgate can't tell. */
async function getUser(userId: string): Promise<unknown> {
  const row = await withTimeout(nullgate.get(`users:${userId}`));
  return row === null ? null : JSON.parse(row);
}

/** For code that runs its own SELECT. False only if there is no row. */
function mayHaveUser(userId: string): Promise<boolean> {
  return withTimeout(nullgate.bf.exists("users", userId)).catch(() => true);
}

// The client goes on connecting in the background if Nullgate is down.
await withTimeout(nullgate.connect()).catch(console.error);
try {
  console.log(await mayHaveUser(process.argv[2]));
  console.log(JSON.stringify(await getUser(process.argv[2])));
} finally {
  nullgate.destroy();
}
