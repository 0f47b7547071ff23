/** Checks for what comes from a file, a link or the browser's storage. */

/** @typedef {(value: any) => boolean} Check */
/** @type {Check} */ export const text = (value) => typeof value === "string";
/** @type {Check} */ export const number = (value) => Number.isFinite(value) && value >= 0;
/** @type {Check} */ export const object = (value) =>
	typeof value === "object" && value !== null && !Array.isArray(value);
/** @type {(check: Check) => Check} */ export const optional = (check) => (value) => value == null || check(value);
/** @type {(check: Check) => Check} */ export const list = (check) => (value) =>
	Array.isArray(value) && value.every(check);
/** @type {(check: Check) => Check} */ export const each = (check) => (value) =>
	object(value) && Object.values(value).every(check);

/** Parses JSON, or returns undefined. @param {string} source */
export function parseJson(source) {
	try {
		return JSON.parse(source);
	} catch {
		return undefined;
	}
}

/** @param {string} source */
export function parseObject(source) {
	const value = parseJson(source);
	return object(value) ? value : undefined;
}
