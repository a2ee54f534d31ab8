// The figures of one period of GET /traffic/history. A figure that has no data is NaN.

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function figures({ seconds, responses, shed, latency_buckets: buckets, slower, models }, model) {
  const from = (least) => sum(Object.entries(responses).map(([status, calls]) => (status >= least ? calls : 0)));
  const own = Object.hasOwn(models, model) ? models[model] : {};
  return {
    calls: from(0),
    rate: from(0) / seconds,
    p50: quantile(buckets, slower, 0.5) * 1000,
    p99: quantile(buckets, slower, 0.99) * 1000,
    slower,
    longest: buckets.at(-1)?.[0],
    errors: from(400) / from(0),
    faults: from(500),
    shed: sum(Object.values(shed)),
    reasons: shed,
    fill: own.results / own.wanted,
    fallback: own.hybrid_fallback / own.hybrid_results,
  };
}

/** Interpolated within its bucket. It is Infinity if it lies among the calls that were `slower` than the last. */
function quantile(buckets, slower, share) {
  const rank = share * (buckets.at(-1)?.[1] + slower);
  if (!rank) return NaN;
  const index = buckets.findIndex(([, calls]) => calls >= rank);
  if (index < 0) return Infinity;
  const [[low, below], [high, within]] = [buckets[index - 1] ?? [0, 0], buckets[index]];
  return low + ((high - low) * (rank - below)) / (within - below);
}
