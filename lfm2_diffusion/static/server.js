/** Talks to the server: waits for the model, holds the key, streams runs. */
/** @import { Run } from "./run.js" */
import { askForKey, showStatus } from "./status.js";

const POLL_MS = 1000;
const LOST = { code: "connection", error: "The connection was lost." };
const STOPPED = { code: "stopped", error: "Stopped." };

/** @type {Promise<Model> | undefined} */ let loading;
/** @type {Promise<string> | undefined} */ let key;
/** The model being served, once known. @type {Model | undefined} */ export let model;

/** Resolves when the model is ready, and shows the progress until then. */
export function ready() {
	loading ??= poll();
	return loading;
}

async function poll() {
	for (;;) {
		const state = await fetch("api/ready", { cache: "no-store" })
			.then((response) => response.json())
			.catch(() => ({ stage: "unreachable" }));
		showStatus(state);
		if (state.ready) {
			model = /** @type {Model} */ (state);
			if (model.auth) key ??= askForKey(false);
			return model;
		}
		await new Promise((resolve) => setTimeout(resolve, POLL_MS));
	}
}

/** Streams the answer into `run`. Every failure ends up there too. @param {Run} run @param {AbortSignal} signal */
export async function generate(run, signal) {
	const stop = () => run.ended || run.add(STOPPED);
	if (signal.aborted) return void stop();
	signal.addEventListener("abort", stop);
	try {
		const response = await post(run.ask, signal);
		if (response.ok && response.body) for await (const line of lines(response.body)) run.add(whole(line, run.latest));
		else run.add(await refusal(response));
	} catch (error) {
		// What fetch throws when stopped or cut off, and JSON.parse at a proxy's page.
		if (!(signal.aborted || error instanceof TypeError || error instanceof SyntaxError)) throw error;
	}
	if (!run.ended) run.add(LOST);
}

/** A frame with every slot, from one with those that changed. @param {Line | Delta} line @param {Frame} before */
function whole(line, before) {
	if (!("changed" in line)) return line;
	const { changed, ...fields } = line;
	const names = /** @type {(keyof Delta["changed"])[]} */ (Object.keys(changed));
	const slots = names.map((name) => [name, Object.assign([...(before[name] ?? [])], changed[name])]);
	return /** @type {Frame} */ ({ ...fields, ...Object.fromEntries(slots) });
}

/** Sends the request, and again once a missing key or a loading model is there. @param {Ask} ask @param {AbortSignal} signal */
async function post(ask, signal) {
	for (;;) {
		await ready();
		const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${await key}` }) };
		const body = JSON.stringify({ ...ask, details: true, delta: true });
		const response = await fetch("api/generate", { method: "POST", headers, body, signal });
		if (response.status === 401) key = askForKey(Boolean(key));
		else if (response.status === 503 && (await refusal(response.clone())).code === "loading") loading = undefined;
		else return response;
	}
}

/** @param {Response} response @returns {Promise<Failure>} */
async function refusal(response) {
	const body = await response.json().catch(() => null);
	if (typeof body?.error !== "string") return { code: "http", error: `The server answered ${response.status}.` };
	const seconds = Number(response.headers.get("Retry-After"));
	return { ...body, error: seconds ? `${body.error} Retry in about ${seconds} s.` : body.error };
}

/** @param {NonNullable<Response["body"]>} body @returns {AsyncGenerator<Line | Delta>} */
async function* lines(body) {
	const reader = body.pipeThrough(new TextDecoderStream()).getReader();
	let partial = "";
	for (let read = await reader.read(); !read.done; read = await reader.read()) {
		const whole = (partial + read.value).split("\n");
		partial = whole.pop() ?? "";
		for (const line of whole) if (line.trim()) yield JSON.parse(line);
	}
}
