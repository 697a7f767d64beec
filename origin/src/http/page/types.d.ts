// The JSON of `/status` and `/status/traffic`, as far as the page reads it.

/** By hop, and then by layer or outcome. */
type Counts = Record<string, Record<string, number | undefined> | undefined>;

interface Status {
  version: string;
  healthy: boolean;
  faults: { cause: string; detail: string }[];
  store: "redis" | "memory";
  keeper: "here" | "elsewhere" | "nowhere";
  lag_seconds: number;
  resources: Resource[];
  ignored_checks: number;
}

interface Resource {
  name: string;
  protected: boolean;
  refusal: string | null;
  filter: {
    kind: string;
    store: string;
    keys: number;
    fill: number;
    snapshot_bytes: number;
    snapshot_age_seconds: number;
    edge: "fits" | "too_large" | "private";
  } | null;
  build: { reason: string; scanned: number; expected: number; failure: string | null } | null;
  builds_finished: number;
  audit: {
    last_pass: { finished_at: number } | null;
    mismatches: Record<"filter" | "cache" | "table", number>;
  };
}

interface Overview {
  now: number;
  origins: number;
  total: Rates;
  resources: Record<string, Rates>;
  last_flood: Flood | null;
  top: {
    clients: { client: string; requests: number; misses: number; limited: number }[];
    keys: { resource: string; key: string; misses: number }[];
    limited: { resource: string | null; requests: number }[];
  };
  guards: { template: string; resource: string; is_observing: boolean; requests: Counts }[];
  history: [number, Counts][];
}

interface Rates {
  condition: "idle" | "normal" | "flood" | "flood_reaching_mysql" | "failing";
  all: number;
  passed_on: number;
  turned_away: number;
  shed: number;
  table_reads: number;
  table_misses: number;
  false_positives: number;
  answers: Counts;
}

interface Flood {
  began: number;
  ended: number;
  is_over: boolean;
  peak: number;
  resource: string | null;
  reached_mysql: boolean;
}

/** A text, or a text with the class that colours it. */
type Cell = string | readonly [text: string, className: string];
