for (const section of document.querySelectorAll("section")) {
  const all = (selector) => [...section.querySelectorAll(selector)];
  const partsOf = (element) => all(`[data-group="${element.closest("[data-group]").dataset.group}"]`);

  all("nav button").forEach((button, chosen, buttons) => {
    button.onclick = () => {
      buttons.forEach((other) => other.setAttribute("aria-pressed", other === button));
      all(".pair").forEach((pair, number) => (pair.hidden = number !== chosen));
    };
  });

  const show = (box) => {
    for (const part of partsOf(box)) {
      part.classList.toggle("on", box.checked);
      if (box.checked && part.tagName === "g") part.parentNode.append(part); // over the grey ones
    }
  };
  const [everyBox, ...boxes] = all("table input");
  for (const box of boxes) box.onchange = () => show(box);
  everyBox.onchange = () => {
    for (const box of [...boxes].reverse()) {
      box.checked = everyBox.checked;
      show(box);
    }
  };

  const point = (target) => {
    const group = target?.closest("[data-group]");
    for (const part of all(".lit")) part.classList.remove("lit");
    for (const part of group ? partsOf(group) : []) part.classList.add("lit");
    section.classList.toggle("pointing", Boolean(group));
  };
  section.onmouseover = (event) => point(event.target);
  section.onmouseleave = () => point(null);
}
