// Figures as people read them.
export const UNKNOWN = "–";

const orUnknown = (format) => (value) => (value == null ? UNKNOWN : format(value));
const number = (options) => new Intl.NumberFormat("en-US", options).format;

export const whole = orUnknown(number({ maximumFractionDigits: 0 }));
export const brief = number({ maximumSignificantDigits: 4 });
export const loss = orUnknown(number({ minimumSignificantDigits: 4, maximumSignificantDigits: 4 }));
export const seconds = orUnknown((value) => `${value.toFixed(value < 10 ? 2 : 1)} s`);
export const gibibytes = orUnknown((value) => `${value.toFixed(1)} GiB`);
export const watts = orUnknown((value) => `${whole(value)} W`);
export const megahertz = orUnknown((value) => `${whole(value)} MHz`);

export const duration = orUnknown((total) => {
  const minutes = Math.round(total / 60);
  const hours = Math.round(total / 3600);
  if (total < 90) return `${Math.round(total)} s`;
  if (minutes < 60) return `${minutes} min`;
  return hours < 48
    ? `${Math.floor(minutes / 60)} h ${minutes % 60} min`
    : `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

const time = (options) => {
  const { format } = new Intl.DateTimeFormat("en-GB", { hour: "2-digit", minute: "2-digit", ...options });
  return (unixSeconds) => format(unixSeconds * 1000);
};
export const minuteOfDay = time({});
export const secondOfDay = time({ second: "2-digit" });
export const dayAndTime = time({ day: "numeric", month: "short", second: "2-digit" });
