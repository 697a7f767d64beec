// The baseline for a request that has to wait: one timer, and then the empty Worker's response.
import empty from "./empty-worker.js";

export default {
  async fetch() {
    await scheduler.wait(5);
    return empty.fetch();
  },
};
