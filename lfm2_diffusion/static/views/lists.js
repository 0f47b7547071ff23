/** Lists as people type and paste them. */

const BULLET = /^(?:[-*+–—]\s+|[•·▪◦]\s*|\d+[.)]\s+)/;
const QUOTED = /"[^"\n]*"|“[^”\n]*”|'[^'\n]*'|‘[^’\n]*’|`[^`\n]*`/.source;
/** Nothing within these separates items. An apostrophe or an inch mark opens no quote. */
const GROUP = `(?<![\\p{L}\\d])(?:${QUOTED})(?![\\p{L}\\d])|\\([^()\\n]*\\)|\\[[^[\\]\\n]*\\]`;

/** The text inside a code fence, or else the whole text. @param {string} text */
export const unfenced = (text) => (text.match(/```(?:[\w-]*[ \t]*\n)?([\s\S]*?)(?:```|$)/)?.[1] ?? text).trim();

/** Without brackets around the whole. @param {string} text */
export const unwrapped = (text) => text.replace(/^\[((?:[^[\]]|\[[^[\]]*\])*)\]$|^\{([^{}]*)\}$/, "$1$2").trim();

/** @param {string} text */
export const linesOf = (text) =>
	text.split("\n").flatMap((line) => line.replaceAll("\u00a0", " ").replaceAll("**", "").trim() || []);

/** @param {string} line */
export const unbulleted = (line) => line.replace(BULLET, "");

/** @param {string} item */
export const unquoted = (item) => (new RegExp(`^(?:${QUOTED})$`).test(item) ? item.slice(1, -1).trim() : item);

/** The items between separators that stand outside quotes and brackets. @param {string} text @param {RegExp} separator */
export function split(text, separator) {
	const pattern = new RegExp(`(${GROUP})|${separator.source}`, "giu");
	const items = text.replace(pattern, (_, group) => group ?? "\0").split("\0");
	return items.flatMap((item) => item.trim() || []);
}

/** The plain way to type a list, unless it would be read as another. @template Item @param {Item[]} items @param {string} plain @param {(text: string) => unknown} read */
export function typed(items, plain, read) {
	try {
		if (JSON.stringify(read(plain)) === JSON.stringify(items)) return plain;
	} catch {}
	return JSON.stringify(items);
}
