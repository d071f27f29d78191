// The models that this key may use, and their prices.

import { call } from "./api.js";
import { count, dollars, note, section, table } from "./dom.js";

const FEATURES = { tools: "tools", reasoning: "reasoning", json_schema: "schemas", vision: "images", web_search: "search" };

/** @type {() => Promise<Node[]>} */
export async function models() {
  const price = (kind) => (model) => (model.price ? dollars(model.price[kind]) : model.metering === "per_call" ? "Per call" : "Free");
  const { data } = await call("v1/models");
  const search = ["Search", (model) => (model.search_price ? dollars(model.search_price) : "Free"), true];
  const [list, add] = table("Models", [
    ["Model", (model) => model.id],
    ["Input", price("input"), true],
    ["Cached input", price("cached_input"), true],
    ["Output", price("output"), true],
    ...(data.some((model) => model.search_price) ? [search] : []),
    ["Context", (model) => count(model.context_length), true],
    ["Features", (model) => Object.keys(FEATURES).flatMap((own) => (model.capabilities[own] ? FEATURES[own] : [])).join(", ")],
  ]);
  add(data);
  return [section("Models", list, note("Prices are for a million tokens, or for one search."))];
}
