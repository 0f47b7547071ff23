/** Names tokens for a visitor. The server spells a byte that is no whole character as \xe8. */

const BYTE = /\\x([89a-f][\da-f])/;
const PART = "(part of a character)";

/** A token as it can be told from its neighbours. @param {string} token */
export function spelled(token) {
	if (/^<(\|.+|.+\||\/s|eos|end_of_turn)>$/.test(token))
		return /end|eo|turn|\//.test(token) ? "(end of answer)" : "(marker)";
	if (BYTE.test(token)) return PART;
	return token.replaceAll("\n", "↵").trim() || (token ? "(space)" : "(no text)");
}

/** @param {string} token */
const bytesOf = (token) =>
	token.split(BYTE).flatMap((part, at) => (at % 2 ? Number.parseInt(part, 16) : [...new TextEncoder().encode(part)]));

/** The characters that it completes after the bytes of earlier slots, if it does. @param {number[]} begun @param {string} token */
function completed(begun, token) {
	const whole = new TextDecoder().decode(Uint8Array.from([...begun, ...bytesOf(token)]));
	return BYTE.test(token) && !whole.includes("\ufffd") ? whole : token;
}

/** The likeliest tokens, and the one that was drawn even if it is none of them. @param {Frame} reveal @param {number} slot */
export function alternativesOf({ alternatives, ids, tokens, confidence }, slot) {
	const listed = alternatives?.[slot] ?? [];
	if (!listed.length) return [];
	const [id, shown] = [ids?.[slot], tokens[slot] ?? ""];
	const drawn = listed.find((other) => other.id === id);
	// A slot that completes a character shows all of it, but holds only its last bytes.
	const own = [...bytesOf((drawn ?? listed[0]).token), 0].findIndex((byte) => byte >> 6 !== 2);
	const begun = bytesOf([...shown][0] ?? "").slice(0, -own);
	const all = drawn || id == null ? listed : [...listed, { id, token: shown, probability: confidence?.[slot] ?? 0 }];
	const named = all.map(({ id, token, probability }) => {
		// A token that joins the word before it would look just like its twin with a space.
		const joined = all.some((other) => other.token === ` ${token}`) ? "…" : "";
		const name = spelled(completed(begun, token));
		return { id, probability, name: name === PART ? name : joined + name };
	});
	// Nobody could choose among several such parts, so the likeliest stands for all.
	const [part, ...others] = named.filter(({ name }) => name === PART);
	for (const { probability } of others) part.probability += probability;
	return named.filter((row) => !others.includes(row));
}
