/** The settings sheet. Its ranges, defaults and modes are the server's. */

import { denoises } from "../stream/server.js";
import { byId, choice, clamp, element } from "./dom.js";

/** Label, increment and help. @type {Record<Ranged, [string, number, string]>} */
const SLIDERS = {
	max_tokens: ["Length", 1, "The most tokens that an answer may have."],
	steps: ["Steps", 1, "The pace: fewer steps force more tokens out at once."],
	threshold: ["Threshold", 0.01, "Guesses this sure are revealed together. 1 turns that off."],
	tolerance: [
		"Tolerance",
		0.05,
		"A word with less than this share of the best token's probability is taken back. 0 never checks; 1 writes what left to right does.",
	],
	block_size: ["Block", 1, "How many slots the model works on at a time."],
	temperature: ["Temperature", 0.05, "0 takes the likeliest token. Higher is more varied."],
	top_p: ["Top-p", 0.01, "Samples only from the likeliest tokens that add up to this share."],
	loop_penalty: ["Loop guard", 0.25, "How hard an answer that repeats itself is steered away. 0 leaves it alone."],
};

/** @type {Record<string, string>} */
const MODES = { diffusion: "Diffusion", ar: "Left to right", speculative: "Speculative" };
const PRESETS = { careful: "Careful", balanced: "Balanced", fast: "Fast" };
const FAST_THRESHOLD = 0.6;
/** Below this share of the model's default steps a token, words double and sentences break. */
const TIGHT_SHARE = 0.75;
/** Above this temperature, a small model writes nonsense. */
const HOT = 1.5;

/** The present values. Another model brings its own. @type {Settings} */
export let settings;
/** The model that the values are for. Until it is ready, they are those from before a reload. @type {{ model: string, values: Settings } | undefined} */
export let chosen;

/** @param {typeof chosen} stored */
export function restoreSettings(stored) {
	chosen = stored;
}

/** A warning that the settings may break the text: its title and its body. @param {Partial<Settings>} settings @param {Model} model */
export function warningOf({ mode, tolerance, temperature = 0, steps = Infinity, max_tokens = 0 }, { defaults }) {
	const advised = Math.ceil(max_tokens * defaults.steps_per_token);
	const harm = "Expect repeated or broken words; this model's default is";
	if (temperature > HOT) return ["High temperature", `it is ${temperature}. ${harm} ${defaults.temperature}.`];
	if (mode !== "diffusion" || tolerance) return undefined;
	if (defaults.tolerance) return ["Not verified", `the tolerance is 0. ${harm} ${defaults.tolerance}.`];
	if (steps < TIGHT_SHARE * advised)
		return ["Tight step budget", `${steps} for ${max_tokens} slots. ${harm} ${advised}.`];
}

/** Fills the sheet, and the composer's choice of mode. @param {Model} model */
export function buildSettings(model) {
	const { steps_per_token, ...defaults } = model.defaults;
	const paced = denoises(model);
	const earlier = chosen?.model === model.model ? chosen.values : undefined;
	settings = { ...defaults };
	chosen = { model: model.model, values: settings };
	let stepsPerToken = steps_per_token;
	/** @type {(() => void)[]} */ const painters = [];

	/** @param {number} share */
	const stepsFor = (share) => clamp(Math.ceil(share * settings.max_tokens), ...model.limits.steps);
	/** @returns {Record<string, Partial<Settings>>} */
	const presets = () => {
		const { threshold, tolerance, block_size } = defaults;
		const balanced = { steps: stepsFor(steps_per_token), threshold, tolerance, block_size };
		// Where guesses are verified, bolder ones are only taken back: a pass of fewer rows is what saves time.
		const faster = tolerance
			? { block_size: Math.ceil(block_size / 2) }
			: { threshold: Math.min(FAST_THRESHOLD, threshold) };
		const careful = { ...balanced, steps: stepsFor(1), threshold: 1, tolerance: tolerance && 1 };
		return { careful, balanced, fast: { ...balanced, ...faster } };
	};

	/** @param {Partial<Settings>} change */
	function apply(change) {
		Object.assign(settings, change);
		if (change.steps) stepsPerToken = settings.steps / settings.max_tokens;
		else if (change.max_tokens) settings.steps = stepsFor(stepsPerToken);
		for (const paint of painters) paint();
	}

	/** @param {(Node | string)[]} head @param {Node} control @param {string} help */
	const field = (head, control, help) =>
		element("div", "field", element("div", "title", ...head), control, element("p", {}, help));

	/** @param {"order" | "cache"} name @param {string} label @param {Record<string, string>} options @param {string} help */
	function options(name, label, options, help) {
		const control = choice(label, options, (value) => apply({ [name]: value }));
		painters.push(() => control.set(settings[name]));
		return field([label], control.node, help);
	}

	const sliders = Object.entries(SLIDERS).map(([key, [label, step, help]]) => {
		const name = /** @type {Ranged} */ (key);
		const [low, high] = model.limits[name];
		const input = element("input", { type: "range", min: String(low), step: String(step), ariaLabel: label });
		const value = element("span");
		input.oninput = () => apply({ [name]: input.valueAsNumber });
		painters.push(() => {
			// Steps and block slots beyond the canvas would go unused.
			const useful = name === "steps" || name === "block_size" ? settings.max_tokens : high;
			input.max = String(clamp(useful, settings[name], high));
			input.value = value.textContent = String(settings[name]);
		});
		return Object.assign(field([label, value], input, help), { hidden: low === high || (name === "steps" && !paced) });
	});

	const warning = element("p", { className: "warning", role: "status" });
	sliders[1].append(warning);
	const preset = choice("Preset", PRESETS, (name) => apply(presets()[name]));
	painters.push(() => {
		const [name] =
			Object.entries(presets()).findLast(([, values]) =>
				Object.entries(values).every(([key, value]) => settings[/** @type {Ranged} */ (key)] === value),
			) ?? [];
		preset.set(name);
		const risk = warningOf(settings, model);
		warning.textContent = risk?.join(": ") ?? "";
		byId("preset").textContent = paced
			? (risk?.[0].toLowerCase() ?? (settings.temperature === defaults.temperature ? name : undefined) ?? "custom")
			: "";
		byId("preset").classList.toggle("warning", Boolean(warning.textContent));
	});

	const mode = /** @type {HTMLSelectElement} */ (byId("mode"));
	mode.replaceChildren(...model.modes.map((value) => element("option", { value }, MODES[value] ?? value)));
	mode.hidden = model.modes.length < 2;
	mode.onchange = () => apply({ mode: mode.value });
	const seed = element("input", { type: "number", min: "0", max: "1e15", placeholder: "Random", ariaLabel: "Seed" });
	const seedFault = element("p", { className: "warning", role: "status" });
	seed.oninput = () => apply({ seed: seed.value && seed.validity.valid ? seed.valueAsNumber : undefined });
	painters.push(() => {
		mode.value = settings.mode;
		seedFault.textContent = seed.validity.valid ? "" : "That is no whole number from 0 to 10¹⁵, so one is drawn.";
	});

	const orders = {
		confidence: "Surest first",
		left_to_right: "From the left",
		entropy: "Entropy",
		margin: "Margin",
		random: "Random",
	};
	const caches = { block: "On", none: "Off" };
	const fields = [
		...sliders,
		field(["Seed"], element("div", {}, seed, seedFault), "With a temperature, one seed always gives one answer."),
	];
	if (paced) {
		fields.unshift(
			field(["Preset"], preset.node, "Careful takes no risk for speed. Fast does less work for each word."),
		);
		fields.push(options("order", "Order", orders, "Which slots of a block are revealed first."));
	}
	if (model.approximate_cache) {
		fields.push(options("cache", "Cache", caches, "Off recomputes everything each pass: exact, and slower."));
	}
	byId("fields").replaceChildren(...fields);
	byId("reset").onclick = () => {
		seed.value = "";
		apply({ ...defaults, seed: undefined });
	};
	seed.value = String(earlier?.seed ?? "");
	apply(earlier ?? {});
}
