/** The page does one thing at a time, from the request to the end of its first playback. Stop ends it. */
import { byId } from "../ui/dom.js";

/** @type {AbortController | undefined} */
let current;

export const busy = () => Boolean(current);

export function stopJob() {
	current?.abort();
}

/** Stops the job in hand and starts another. */
export function startJob() {
	stopJob();
	const job = new AbortController();
	const finish = () => current === job && show(undefined);
	job.signal.addEventListener("abort", finish);
	show(job);
	return { signal: job.signal, finish };
}

/** @param {AbortController | undefined} job */
function show(job) {
	current = job;
	byId("send").textContent = job ? "Stop" : "Send";
	byId("send").classList.toggle("stop", busy());
}
