// The form for a new case.

import { ask, byId, element, upload } from "./api.js";

let choices;
let held = null; // a slide that the server already has: { slide, name }
let modelShown = Promise.resolve();

export function startForm(given, onAccepted) {
  choices = given;
  const titles = choices.models.map(({ uri, title, aliases }) =>
    element("option", { value: uri }, `${title} (${aliases.join(", ") || "not promoted"})`),
  );
  byId("model").replaceChildren(...titles);
  byId("slides").replaceChildren(...choices.slides.map((value) => element("option", { value })));
  byId("picker").hidden = !choices.slides.length;
  byId("limit").textContent = `Drop or browse, up to ${choices.upload_limit_bytes / 1e9} GB`;
  byId("model").onchange = () => (modelShown = showModel(covariates()).catch(refuse));
  byId("file").onchange = () => choose(null, byId("file").files[0]?.name, "");
  byId("picked").oninput = () => {
    byId("file").value = "";
    choose(null, null, byId("picked").value);
  };
  byId("order").onsubmit = async (event) => {
    event.preventDefault();
    byId("analyse").disabled = byId("refusal").hidden = true;
    await submit().then(onAccepted, refuse);
    byId("analyse").disabled = false;
    byId("sending").hidden = true;
  };
  byId("model").onchange();
}

export function fillForm(order) {
  byId("file").value = "";
  choose({ slide: order.slide, name: order.name }, order.name, "");
  byId("mpp").value = order.mpp ?? "";
  byId("scale").open = Boolean(order.mpp);
  if (choices.models.some(({ uri }) => uri === order.model)) byId("model").value = order.model;
  modelShown = showModel(order.covariates).catch(refuse);
  byId("model").focus();
}

function choose(slide, name, picked) {
  held = slide;
  byId("chosen").textContent = name ?? "Upload a slide";
  byId("picked").value = picked;
  byId("refusal").hidden = true;
}

function covariates() {
  const fields = [...byId("covariates").querySelectorAll("[name]")];
  return Object.fromEntries(fields.map((field) => [field.name, field.value]));
}

async function showModel(values) {
  const uri = byId("model").value;
  const model = await ask(`model?uri=${encodeURIComponent(uri)}`);
  if (uri !== byId("model").value) return;
  byId("predicts").textContent = `Predicts ${model.predicts}`;
  const fields = model.covariates.map(({ name, levels }) => {
    const options = ["", ...levels].map((value) => element("option", { value }, value || "unknown"));
    const field = levels.length
      ? element("select", { name }, ...options)
      : element("input", { name, inputMode: "decimal", autocomplete: "off" });
    field.value = values[name] ?? "";
    return element("label", {}, element("span", {}, name), field);
  });
  byId("covariates").replaceChildren(...fields);
}

async function submit() {
  await modelShown;
  // Read before the upload, which may take minutes.
  const details = { model: byId("model").value, covariates: covariates(), mpp: byId("mpp").value || null };
  const file = byId("file").files[0];
  const picked = byId("picked").value;
  if (file && !held) {
    if (file.size > choices.upload_limit_bytes) {
      throw new Error(`${file.name}: larger than the upload limit of ${choices.upload_limit_bytes / 1e9} GB`);
    }
    Object.assign(byId("sending"), { hidden: false, value: 0 });
    held = { slide: await upload(file, (share) => (byId("sending").value = share)), name: file.name };
  }
  if (!held && !picked) throw new Error("Upload or pick a slide first.");
  const accepted = await ask("cases", "POST", { ...details, ...(held ?? { slide: `folder:${picked}`, name: picked }) });
  // One patient's details must not carry over to the next slide.
  for (const field of byId("order").querySelectorAll("#covariates [name], #mpp, #file")) field.value = "";
  choose(null, null, "");
  return accepted;
}

function refuse(error) {
  Object.assign(byId("refusal"), { textContent: error.message, hidden: false });
  byId("scale").open ||= error.message.includes("microns per pixel");
}
