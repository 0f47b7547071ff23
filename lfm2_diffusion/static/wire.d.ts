// What the server sends and accepts.

type Message = { role: string; content: string };
type Alternative = { id: number; token: string; probability: number };
type CanvasItem = string | number | object | null;
type Failure = { error: string; code: string; field?: string };

interface Settings {
	mode: string;
	max_tokens: number;
	steps: number;
	block_size: number;
	temperature: number;
	top_p: number;
	threshold: number;
	tolerance: number;
	order: string;
	cache: string;
	seed?: number;
}

interface Task {
	canvas?: CanvasItem[];
	template?: string;
	response_format?: object;
	structured_outputs?: object;
	show_schema?: boolean;
}

interface Ask extends Partial<Settings>, Task {
	messages: Message[];
	prediction?: string;
	closed?: boolean;
	cache_salt?: string;
}

interface Frame {
	step: number;
	tokens: (string | null)[];
	revealed: number[];
	corrected?: number[];
	block?: [number, number];
	ms?: number;
	ids?: (number | null)[];
	confidence?: (number | null)[];
	guesses?: (string | null)[];
	alternatives?: Record<string, Alternative[]>;
}

type BySlot = "tokens" | "ids" | "confidence" | "guesses";

interface Delta extends Omit<Frame, BySlot> {
	changed: Partial<Record<BySlot, Record<number, string | number | null>>>;
}

interface FirstFrame extends Frame, Task {
	format: number;
	model: string;
	messages: Message[];
	settings: Settings;
	seed: number;
	prediction?: string;
	queue?: number;
}

interface Done {
	done: true;
	text: string;
	finish_reason: string;
	usage: { completion_tokens: number; passes: number };
	timing: { total_ms: number; tokens_per_second: number };
}

type Line = FirstFrame | Frame | Done | Failure;
type Ranged = "max_tokens" | "steps" | "block_size" | "temperature" | "top_p" | "threshold" | "tolerance";

interface Model {
	model: string;
	backend: string;
	threads: number;
	modes: string[];
	lookahead: "canvas" | "block";
	shapes: boolean;
	mask_id: number;
	approximate_cache: boolean;
	defaults: Settings & { steps_per_token: number };
	limits: Record<Ranged, [number, number]>;
	examples: string[];
	fill_examples: { prompt: string; text: string }[];
	notice: string | null;
	warning: string | null;
	auth: boolean;
}

type Loading = { stage: string; progress?: number | null; error?: string; notice?: string | null };

// The page's own.

type Edited = { text: string; cutOff: boolean; tries?: number };
type Draft = { prompt: string; gaps?: string; fields?: string; question?: string; labels?: string };
