// The worklist, and the case that the address names.

import { ask, byId, element } from "./api.js";
import { fillForm, startForm } from "./order.js";
import { closeSlide, flyTo, openSlide, setScale, showOverlay, startViewer } from "./viewer.js";

const MOST_LISTED = 200;
const INVITATION = byId("placeholder").textContent;
let cases = [];
let listTimer;
let visit = 0; // an answer that comes after another case was opened is dropped

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function stage({ progress }) {
  if (!progress) return "Waiting for earlier cases";
  return progress[1] ? `Reading tile ${progress[0]} of ${progress[1]}` : "Preparing";
}

function drawWorklist() {
  const wanted = byId("filter").value.toLowerCase();
  const matching = cases.filter((each) => `${each.order.name} ${each.headline}`.toLowerCase().includes(wanted));
  const rows = matching.slice(0, MOST_LISTED).map((each) => {
    const state = { done: each.headline, failed: "Failed", waiting: stage(each) }[each.status];
    const made = new Date(each.created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const link = element(
      "a",
      { href: `#${each.id}`, title: each.order.name, ariaCurrent: String(location.hash === `#${each.id}`) },
      element("strong", {}, each.order.name),
      element("span", { className: each.doubtful ? "doubtful" : each.status }, each.doubtful ? `Unreliable: ${state}` : state),
      element("span", { className: "note" }, made),
    );
    return element("li", {}, link);
  });
  if (matching.length > MOST_LISTED) rows.push(element("li", { className: "note" }, "Filter to see older cases."));
  byId("worklist").replaceChildren(...rows);
}

async function refreshWorklist() {
  let wait = 2000;
  try {
    const fresh = (await ask("cases")).cases;
    if (JSON.stringify(fresh) !== JSON.stringify(cases)) {
      cases = fresh;
      drawWorklist();
    }
    byId("offline").hidden = true;
    wait = cases.some((each) => each.status === "waiting") ? 1000 : 10000;
  } catch {
    Object.assign(byId("offline"), { textContent: "The server does not answer.", hidden: false });
  }
  clearTimeout(listTimer);
  listTimer = setTimeout(refreshWorklist, wait);
}

function drawCase(found) {
  byId("case").hidden = false;
  byId("name").textContent = found.order.name;
  byId("panel").innerHTML = found.panel; // the server's template has escaped all text
  byId("working").hidden = found.status !== "waiting";
  byId("stage").textContent = stage(found);
  if (found.progress?.[1]) byId("progress").value = found.progress[0] / found.progress[1];
  else byId("progress").removeAttribute("value");
  Object.assign(byId("report"), { href: `api/cases/${found.id}/report`, hidden: !found.findings });
  byId("again").onclick = () => fillForm(found.order);
  byId("delete").onclick = async () => {
    if (!confirm(`Delete the case of ${found.order.name}? An uploaded slide goes with its last case.`)) return;
    await ask(`cases/${found.id}`, "DELETE");
    location.hash = "";
    refreshWorklist();
  };
}

function drawOverlays(address, findings) {
  const buttons = findings.overlays.map((overlay, number) => {
    const button = element("button", {}, overlay.title);
    button.onclick = () => {
      for (const each of buttons) each.ariaPressed = String(each === button);
      showOverlay(`${address}/overlays/${number}`);
      byId("legend").querySelectorAll("span").forEach((end, place) => (end.textContent = overlay.legend[place]));
      byId("top-title").textContent = `${overlay.top_title}: ${overlay.title}`;
      const tiles = overlay.top.map((corner, rank) => {
        const image = element("img", { src: `${address}/overlays/${number}/top/${rank}`, alt: `Go to tile ${rank + 1}` });
        return element("button", { onclick: () => flyTo(corner, findings.tile_side) }, image);
      });
      byId("top").replaceChildren(...tiles);
    };
    return button;
  });
  byId("overlays").replaceChildren(...buttons);
  showOverlayTools(buttons.length > 0);
  buttons[0]?.click();
}

function showOverlayTools(shown) {
  for (const id of ["overlays", "fade", "legend", "evidence"]) byId(id).hidden = !shown;
}

async function openCase() {
  const mine = ++visit;
  const path = `cases/${encodeURIComponent(location.hash.slice(1))}`;
  closeSlide();
  showOverlayTools(false);
  drawWorklist();
  byId("case").hidden = true;
  byId("placeholder").textContent = location.hash ? "" : INVITATION;
  let slideOpened;
  for (let wait = 40; location.hash; wait = Math.min(1.05 * wait, 500)) {
    const found = await ask(path).catch((error) => ({ failure: error }));
    if (mine !== visit) return;
    if (found.failure?.status) return void (byId("placeholder").textContent = found.failure.message);
    if (!found.failure) {
      drawCase(found);
      slideOpened ??= ask(`${path}/slide`).then(
        (size) => mine === visit && openSlide(`api/${path}/slide`, size),
        (error) => void (byId("placeholder").textContent = `The slide cannot be shown: ${error.message}`),
      );
    }
    if (found.status === "done" || found.status === "failed") {
      refreshWorklist();
      if (found.findings && (await slideOpened) && mine === visit) {
        setScale(found.findings.mpp);
        drawOverlays(`api/${path}`, found.findings);
      }
      return;
    }
    await pause(wait);
  }
}

const choices = await ask("choices");
startViewer(choices);
startForm(choices, (accepted) => {
  location.hash = accepted.id;
  refreshWorklist();
});
byId("filter").oninput = drawWorklist;
addEventListener("hashchange", openCase);
refreshWorklist();
openCase();
