// Numbers and times as text. A figure that has no data is a dash.

function formatter(options) {
  const { format } = new Intl.NumberFormat("en-US", options);
  return (value) => (Number.isFinite(value) ? format(value).replace("-", "−") : "–");
}

const places = (digits) => ({ minimumFractionDigits: digits, maximumFractionDigits: digits });

export const count = formatter(places(0));
export const tenths = formatter(places(1));
export const percent = formatter({ style: "percent", ...places(1) });
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

/** A time's day and its clock, with seconds if asked for. What is no date, such as a flight's far end, stays as it is. */
export function moment(time, exact = false) {
  const parts = new Date(time).toJSON()?.match(/^(\d{4}-.{5})T(.{5})(.{3})/);
  return parts ? `${parts[1]} ${parts[2]}${exact && parts[3] !== ":00" ? parts[3] : ""} UTC` : String(time);
}

export const minute = (time) => new Date(time).toISOString().slice(11, 16);
export const clock = (time) => `${new Date(time).toISOString().slice(11, 19)} UTC`;

/** One format for a whole column, so that its points line up. The largest value gets `digits` significant ones. */
export function fitted(values, digits, options = {}) {
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), 0) || 1;
  const decimals = digits - 1 - Math.floor(Math.log10(largest));
  return formatter({ ...places(Math.min(Math.max(decimals, 0), 12)), ...options });
}
