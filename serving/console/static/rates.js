// The traffic between two readings of the host's running totals. A figure that has no data is NaN.

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** An answer of GET /traffic, as the counters that the figures need. */
export function reading({ time, responses, shed, latency_buckets: buckets, versions }, model) {
  const statuses = (least) => sum(Object.entries(responses).map(([status, calls]) => (status >= least ? calls : 0)));
  const own = (field) => sum(versions.filter((one) => one.model === model).map((one) => one[field]));
  return {
    buckets,
    counters: {
      time,
      shed,
      calls: statuses(0),
      errors: statuses(400),
      faults: statuses(500),
      wanted: own("wanted"),
      results: own("results"),
      hybrid: own("hybrid_results"),
      fallback: own("hybrid_fallback"),
    },
  };
}

/** Totals fall when the host restarts, or unloads a version. */
export const follows = (earlier, later) =>
  Object.entries(later.counters).every(([name, total]) => total >= earlier.counters[name]);

export function between(earlier, later) {
  const gain = (name) => later.counters[name] - earlier.counters[name];
  const buckets = later.buckets.map(([bound, calls], index) => [bound, calls - (earlier.buckets[index]?.[1] ?? 0)]);
  return {
    seconds: gain("time"),
    rate: gain("calls") / gain("time"),
    p50: quantile(buckets, 0.5) * 1000,
    p99: quantile(buckets, 0.99) * 1000,
    errors: gain("errors") / gain("calls"),
    faults: gain("faults"),
    shed: gain("shed"),
    fill: gain("results") / gain("wanted"),
    fallback: gain("fallback") / gain("hybrid"),
  };
}

/** Interpolated within its bucket, among the calls that the buckets hold. */
function quantile(buckets, share) {
  const rank = share * buckets.at(-1)?.[1];
  if (!rank) return NaN;
  const index = buckets.findIndex(([, calls]) => calls >= rank);
  const [[low, below], [high, within]] = [buckets[index - 1] ?? [0, 0], buckets[index]];
  return low + ((high - low) * (rank - below)) / (within - below);
}
