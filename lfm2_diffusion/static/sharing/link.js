/** Share links. The request travels in the fragment, which no server or proxy logs. */

import { hasIds } from "../stream/run.js";
import { Refusal } from "../stream/server.js";
import { notify } from "../ui/status.js";
import { parseObject } from "./checks.js";
import { isOrigin } from "./saved-run.js";

/** Version 2 ends in the request, whose JSON shows any cut. Version 1 ends in the model's name, which does not. */
const VERSIONS = ["1", "2"];
export const DAMAGED = "it is damaged or cut short";
/** Punctuation that sticks to a link which was copied out of a sentence. */
const PUNCTUATION = /[\s.,;:!?)\]>"'*’”»…。、）]+$/;

/**
 * @typedef {object} Link
 * @property {any} request The body for the view's route.
 * @property {string} [view] Only for a view with a route of its own.
 * @property {string} [model]
 * @property {Edited} [edit]
 * @property {number} [until] The run was stopped once it had revealed so many tokens.
 * @property {boolean} [endsInModel]
 */

/** @param {Link} link */
export function linkTo({ view, model = "", edit, until, request }) {
	const fields = {
		v: "2",
		...(view && { view }),
		model,
		...(edit && { edit: JSON.stringify(edit) }),
		...(until && { until: String(until) }),
	};
	return new URL(`#${new URLSearchParams({ ...fields, request: JSON.stringify(request) })}`, location.href).href;
}

/** Nothing for a fragment that is no share link. Throws for a broken one. @param {string} fragment @returns {Link | undefined} */
export function readLink(fragment) {
	const entries = [...new URLSearchParams(fragment.slice(1))];
	const { v, view, model, edit, until, request } = Object.fromEntries(entries);
	// A link that was encoded again as a whole has no fields left.
	if (v === undefined && !/^#v%(25)*3D/i.test(fragment)) return undefined;
	if (/^\d+$/.test(v) && !VERSIONS.includes(v))
		throw new Error(`it has version ${v}, and this page reads versions ${VERSIONS.join(" and ")}`);
	const body = parseObject(request?.replace(PUNCTUATION, ""));
	const origin = edit === undefined ? undefined : parseObject(edit);
	if (!VERSIONS.includes(v) || !body || (edit !== undefined && !isOrigin(origin))) throw new Error(DAMAGED);
	return {
		view,
		model,
		edit: origin,
		until: Number(until) || undefined,
		request: body,
		endsInModel: entries.at(-1)?.[0] === "model",
	};
}

/** Says what may differ on this server. Throws if the link cannot run here. @param {Link} link @param {Model} served */
export function checkModel({ request, model = "", endsInModel }, { model: name }) {
	if (model === name || (endsInModel && model.replace(PUNCTUATION, "") === name)) return;
	/** Whatever became of its escapes. @param {string} text */
	const letters = (text) => text.replace(/%(25)*[\da-f]{0,2}|[^\p{L}\d]/giu, "");
	const [ours, theirs] = [letters(name), letters(model)];
	const isDamaged = !model || (/[% ]/.test(model) && ours === theirs) || (endsInModel && ours.startsWith(theirs));
	if (hasIds(request))
		throw new Refusal(isDamaged ? DAMAGED : `it edits an answer by ${model}, and this server runs ${name}`);
	const made = isDamaged ? "is damaged where it names its model" : `was made with ${model}`;
	notify(`This link ${made}. This server runs ${name}, so the answer may differ.`);
}

/** @param {Link} link @param {Model} served @returns {Ask} */
export function askOf(link, served) {
	// A link with settings but no tolerance was answered without verification.
	const ask = "threshold" in link.request ? { tolerance: 0, ...link.request } : link.request;
	return served.limits.tolerance[1] || link.model === served.model ? ask : { ...ask, tolerance: 0 };
}
