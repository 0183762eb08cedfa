"""The page's style sheet. A class names a colour, `--c`, for any shape."""

STYLE = """
:root { color-scheme: light dark; --text: #1c2128; --faint: #59636e; --rule: #d8dee4;
  --page: #fff; --card: #f5f7f9; --flag: #b3400c }
@media (prefers-color-scheme: dark) { :root { --text: #e4e9ef; --faint: #9aa5b1; --rule: #343c46;
  --page: #12161c; --card: #1b212a; --flag: #ffa066 } }
.engines, .a { --c: #3585d6 } .reward, .b { --c: #e08a1e } .training { --c: #22a07a }
.handover { --c: #b072c8 } .other, .ready { --c: #8a94a0 } .validation { --c: #d9607f }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page);
  max-width: 1060px; margin: 0 auto; padding: 16px 20px 60px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 36px 0 0 } h2 { font-size: 17px; margin: 30px 0 8px }
p { margin: 6px 0 } .faint, th, small { color: var(--faint); font-weight: 400 }
code, pre { font: 13px/1.45 ui-monospace, monospace } b code { font-size: 15px; font-weight: 700 }
pre { white-space: pre-wrap; margin: 4px 0; unicode-bidi: isolate; overflow: hidden }
pre.sampled { border-left: 3px solid #22a07a; padding-left: 8px }
img { max-width: 100%; margin: 0 6px 6px 0; border: 1px solid var(--rule) }
pre.inserted { color: var(--faint) }
.cards, .grid { display: grid; gap: 14px 20px; margin-top: 14px }
.cards { grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)) }
.grid { grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
.texts { grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
.card { background: var(--card); border-radius: 8px; padding: 10px 16px }
.flag b, figure.flag figcaption { color: var(--flag) }
figure { margin: 0 } figcaption { font-weight: 600; font-size: 14px } small { font-size: 12px }
figcaption small { display: block; min-height: 18px }
.bar { display: flex; height: 26px; gap: 1px } .bar div, i { background: var(--c) }
.legend span { margin-right: 18px; display: inline-block; font-size: 13px }
i { display: inline-block; width: 11px; height: 11px; margin-right: 6px }
.wait { opacity: .4 } .scroll { overflow-x: auto } .wide { min-width: 860px }
table { border-collapse: collapse; width: 100%; font-size: 14px }
td, th { text-align: left; padding: 4px 14px 4px 0; border-bottom: 1px solid var(--rule);
  vertical-align: top; overflow-wrap: break-word }
.parts :is(td, th):nth-child(n+3) { text-align: right; white-space: nowrap }
.parts tr th:last-child:nth-child(n) { text-align: center }
.parts td:last-child { width: 26% } .parts td div { height: 14px; margin-top: 4px;
  background: var(--c) }
.settings { table-layout: fixed } .settings td, td code { overflow-wrap: anywhere }
@media (max-width: 700px) { .parts :is(td, th):last-child { display: none } }
svg { width: 100%; display: block } text { font-size: 11px; fill: var(--faint) }
text.lane { font-size: 13px; fill: var(--text) } line { stroke: var(--rule) }
rect, polygon, circle { fill: var(--c) } polygon.band { opacity: .2 }
polyline { fill: none; stroke: var(--c); stroke-width: 1.8; stroke-linejoin: round }
"""
