// Numbers and times as text. A figure that has no data is a dash.

function formatter(options) {
  const { format } = new Intl.NumberFormat("en-US", options);
  return (value) => (Number.isFinite(value) ? format(value).replace("-", "−") : "–");
}

const places = (digits) => ({ minimumFractionDigits: digits, maximumFractionDigits: digits });

export const count = formatter(places(0));
export const tenths = formatter(places(1));
export const percent = formatter({ style: "percent", ...places(1) });
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const moment = (time) => `${new Date(time).toISOString().slice(0, 16).replace("T", " ")} UTC`;

/** One format for a whole column, so that its points line up. The largest value gets `digits` significant ones. */
export function fitted(values, digits, options = {}) {
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), 0) || 1;
  const decimals = digits - 1 - Math.floor(Math.log10(largest));
  return formatter({ ...places(Math.min(Math.max(decimals, 0), 12)), ...options });
}
