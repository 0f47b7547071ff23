/** Talks to the server: waits for the model, holds the key, and turns every way to fail into a line. */
/** @import { Run } from "./run.js" */

import { showStatus } from "../ui/status.js";
import { askForKey, focusKey, forgoKey } from "./key.js";

const POLL_MS = 1000;
/** Two timeouts: after the first the page reports the silence, and after the second it gives up. */
const [QUIET_S, SILENT_S] = [15, 120];
/** In tokens: a chat that leaves an answer less drops its oldest turns. */
const LEAST_ROOM = 256;
const LOST = { code: "connection", error: "The connection was lost." };
const SILENT = { code: "silent", error: "The server has stopped answering." };
const STOPPED = { code: "stopped", error: "Stopped." };
const UNREACHABLE = { stage: "unreachable" };
/** Only this tab reuses its prompts. */
const SALT = crypto.getRandomValues(new Uint32Array(4)).join();

/** @typedef {(status: string) => void} Say Tells what a request is waiting for. */

/** A request that the page itself will not send. Its `cause` may name the box that is at fault. */
export class Refusal extends Error {}

/** Fires "model" when one is first seen, and when another takes its place, and "idle" when a request ends. */
export const server = new EventTarget();
/** @type {Model | undefined} */ export let model;
/** @type {Promise<Model | Loading> | undefined} */ let looking;
/** @type {Promise<void> | undefined} */ let askingForKey;
let key = "";
/** How many requests have not ended yet. */
export let openRequests = 0;

/** @param {string} key */
const headersWith = (key) => ({ "X-Requested-With": "page", ...(key && { "X-API-Key": key }) });

/** The server's state. Until that is a model, it goes on looking. @returns {Promise<Model | Loading>} */
export function look(delay = 0) {
	looking ??= (async () => {
		if (delay) await new Promise((resolve) => setTimeout(resolve, delay));
		const state = await fetch("api/ready", { cache: "no-store", signal: AbortSignal.timeout(QUIET_S * 1000) })
			.then((response) => response.json())
			// A proxy may answer in the place of a server that is restarting.
			.then((state) => ("ready" in state ? state : UNREACHABLE))
			.catch(() => UNREACHABLE);
		looking = undefined;
		showStatus(state);
		if (!state.ready) look(POLL_MS);
		else if (state.model !== model?.model) {
			model = state;
			server.dispatchEvent(new Event("model"));
		}
		if (state.ready && state.auth && !key) needKey();
		else if (state.ready && !state.auth) forgoKey();
		return state;
	})();
	return looking;
}

function needKey() {
	/** @param {string} typed */
	const statusWith = async (typed) => {
		const signal = AbortSignal.timeout(QUIET_S * 1000);
		return (await fetch("v1/models", { cache: "no-store", headers: headersWith(typed), signal })).status;
	};
	askingForKey ??= askForKey(Boolean(key), statusWith).then((typed) => {
		[key, askingForKey] = [typed, undefined];
	});
}

/** @template Value @param {Promise<Value>} promise @param {AbortSignal} signal @returns {Promise<Value>} */
function until(promise, signal) {
	signal.throwIfAborted();
	return Promise.race([promise, new Promise((_, reject) => signal.addEventListener("abort", reject))]);
}

/** Asks anew each time, as the server may have been restarted with another model. @param {AbortSignal} signal @param {Say} say */
export async function ready(signal, say) {
	for (;;) {
		const state = await until(look(), signal);
		if ("stage" in state && state.stage === "failed")
			throw new Refusal(`${state.error} Waiting will not help: the server needs attention.`);
		if ("model" in state && !askingForKey) return state;
		say(askingForKey ? "Waiting for the API key…" : "Waiting for the model…");
		if (!askingForKey) continue;
		focusKey();
		await until(askingForKey, signal);
	}
}

/** Throws what is the page's own fault. @param {unknown} error @param {AbortSignal} stop @returns {Failure} */
export function failureOf(error, stop) {
	if (stop.aborted) return STOPPED;
	if (error instanceof Refusal) return { code: "refused", error: error.message };
	// What fetch throws when cut off, and JSON.parse at a proxy's page.
	if (error instanceof TypeError || error instanceof SyntaxError) return LOST;
	throw error;
}

/**
 * The lines of a reply. Whatever goes wrong is the last of them.
 * @param {string} route @param {(model: Model) => object} build @param {AbortSignal} stop @param {Say} say
 * @returns {AsyncGenerator<any>}
 */
export async function* exchange(route, build, stop, say) {
	const silence = new AbortController();
	const signal = AbortSignal.any([stop, silence.signal]);
	/** @type {number[]} */ let timers = [];
	const rest = () => timers.splice(0).map(clearTimeout);
	const heard = () => {
		rest();
		say("");
		const probe = async () => {
			say(`No word from the server for ${QUIET_S} s. Still waiting…`);
			if (!("model" in (await look())) && pending.length) silence.abort();
		};
		const pending = [setTimeout(probe, QUIET_S * 1000), setTimeout(() => silence.abort(), SILENT_S * 1000)];
		timers = pending;
	};
	/** @returns {Promise<Response>} */
	const post = async () => {
		const body = JSON.stringify({ cache_salt: SALT, ...build(await ready(signal, say)) });
		const headers = { "Content-Type": "application/json", ...headersWith(key) };
		heard();
		const response = await fetch(route, { method: "POST", headers, body, signal });
		if (response.status === 401) needKey();
		// The server may have begun to restart since it was ready.
		else if (response.status !== 503 || "model" in (await look())) return response;
		rest();
		return post();
	};
	openRequests++;
	try {
		const response = await post();
		if (!response.ok || !response.body) return yield await refusal(response);
		for await (const line of lines(response.body)) {
			heard();
			yield line;
			if ("done" in line || "error" in line || "results" in line) return;
		}
		yield LOST;
	} catch (error) {
		yield silence.signal.aborted ? SILENT : failureOf(error, stop);
	} finally {
		rest();
		openRequests--;
		server.dispatchEvent(new Event("idle"));
	}
}

/** Whether the model has the mode diffusion. @param {Model} model */
export const denoises = ({ modes }) => modes.includes("diffusion");

/** Without what only a denoiser can honour, which an edit or a link may ask for. @param {Ask} ask @param {Model} model */
function fromTheLeft({ mode = "", steps, block_size, threshold, tolerance, order, ...rest }, { modes, defaults }) {
	return { ...rest, mode: modes.includes(mode) ? mode : defaults.mode };
}

/** A length that the server chooses yields to a long prompt, and takes no memory. @param {Ask} ask @param {Model} model */
function withoutUsualLength({ max_tokens, steps, ...rest }, { defaults }) {
	const isUsual = !rest.canvas && max_tokens === defaults.max_tokens && (steps ?? defaults.steps) === defaults.steps;
	return isUsual ? rest : { max_tokens, steps, ...rest };
}

/** The prompt is too long, or leaves too little room for an answer. @param {Line} line @param {Run} run */
function isCramped(line, { ask }) {
	if ("error" in line) return ["prompt", "max_tokens"].includes(line.field ?? "");
	return "format" in line && line.settings.max_tokens < Math.min(LEAST_ROOM, ask.max_tokens ?? 0);
}

/**
 * Streams an answer into `run`.
 * @param {Run} run @param {(model: Model) => Ask} build @param {AbortSignal} stop
 * @param {() => boolean} shorten Makes the next build's prompt shorter, if it can.
 * @returns {Promise<void>}
 */
export async function generate(run, build, stop, shorten = () => false) {
	stop.addEventListener("abort", () => run.ended || run.add(STOPPED));
	const attempt = new AbortController();
	const signal = AbortSignal.any([stop, attempt.signal]);
	/** @param {Model} model */
	const body = (model) => {
		run.sent = build(model);
		run.ask = denoises(model) ? run.sent : fromTheLeft(run.sent, model);
		return { ...withoutUsualLength(run.ask, model), details: true, delta: true };
	};
	for await (const line of exchange("api/generate", body, signal, (status) => run.wait(status))) {
		if (!run.first && isCramped(line, run) && shorten()) {
			attempt.abort();
			return generate(run, build, stop, shorten);
		}
		if (!run.ended) run.add(line);
		if (run.until && !run.ended && run.revealedCount >= run.until) {
			attempt.abort();
			run.add(STOPPED);
		}
	}
}

/** @param {Response} response @returns {Promise<Failure>} */
async function refusal(response) {
	const body = await response.json().catch(() => null);
	if (typeof body?.error !== "string") return { code: "http", error: `The server answered ${response.status}.` };
	const seconds = Number(response.headers.get("Retry-After"));
	return { ...body, error: seconds ? `${body.error} Retry in about ${seconds} s.` : body.error };
}

/** @param {NonNullable<Response["body"]>} body */
async function* lines(body) {
	const reader = body.pipeThrough(new TextDecoderStream()).getReader();
	let partial = "";
	for (let read = await reader.read(); !read.done; read = await reader.read()) {
		const whole = (partial + read.value).split("\n");
		partial = whole.pop() ?? "";
		for (const line of whole) if (line.trim()) yield JSON.parse(line);
	}
	if (partial.trim()) yield JSON.parse(partial);
}
