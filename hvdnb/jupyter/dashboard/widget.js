const MOST_TABS = 8;
const PATIENCE_MS = 1500;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function stopButton(model) {
  const button = element("button", {
    className: "hvdnb-stop",
    textContent: "Stop",
    title: "Stop all ranks after the same step. The workers keep their variables.",
  });
  let asked = false;
  // Unlike `disabled`, this keeps the keyboard's focus.
  const show = () => button.setAttribute("aria-disabled", asked || !model.get("can_stop"));
  button.onclick = () => {
    if (asked || !model.get("can_stop")) return;
    asked = true;
    show();
    model.send({ type: "stop" });
    setTimeout(() => {
      if (model.get("can_stop") && model.get("blocks_kernel")) {
        model.widget_manager?.kernel?.interrupt();
      }
    }, PATIENCE_MS);
  };
  model.on("change:can_stop", show);
  show();
  return button;
}

function rankOutput(model) {
  const ranks = model.get("ranks");
  const text = element("pre", { hidden: true, tabIndex: 0 });
  const tabs = element("div", { className: "hvdnb-tabs" }, "Output of rank");
  let chosen = null;

  function show() {
    const followsEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
    const output = model.get("outputs").find(([, group]) => group.includes(chosen));
    text.hidden = chosen === null;
    text.textContent = output?.[0] || "Nothing printed yet.";
    text.setAttribute("aria-label", `Output of rank ${chosen}`);
    if (followsEnd) text.scrollTop = text.scrollHeight;
    for (const tab of tabs.querySelectorAll("button")) {
      tab.setAttribute("aria-pressed", tab.textContent === String(chosen));
    }
  }

  function choose(rank) {
    chosen = rank;
    show();
  }

  if (ranks.length <= MOST_TABS) {
    for (const rank of ranks) {
      const onclick = () => choose(chosen === rank ? null : rank);
      tabs.append(element("button", { textContent: rank, title: `Rank ${rank}`, onclick }));
    }
  } else {
    const list = element("select", {}, ...["", ...ranks].map((rank) => new Option(rank)));
    list.setAttribute("aria-label", "Rank whose output to show");
    list.onchange = () => choose(list.value === "" ? null : Number(list.value));
    tabs.append(list);
  }
  model.on("change:outputs", show);
  show();
  return [tabs, text];
}

function render({ model, el }) {
  const headline = element("span", { role: "status" });
  const body = element("div");
  const show = () => {
    headline.textContent = model.get("headline");
    const scrolled = body.querySelector("table")?.parentElement.scrollLeft;
    // The kernel has escaped everything in it that came from the user.
    body.innerHTML = model.get("body");
    body.querySelector("table")?.parentElement.scrollTo(scrolled, 0);
  };
  model.on("change:headline", show);
  model.on("change:body", show);
  show();
  const top = element("div", { className: "hvdnb-top" }, stopButton(model), headline);
  const box = element("div", { className: "hvdnb-dashboard" }, top, body, ...rankOutput(model));
  // JupyterLab would take Enter and Space for its own commands.
  box.dataset.lmSuppressShortcuts = "true";
  el.append(box);
}

export default { render };
