"""The looks of the page."""

from qonnx_ext.report.drawing import STYLES

ROW_HEIGHT = 24  # in pixels. The graph is drawn beside the rows, so none may grow

_PLACES = "".join(
    f".{place.value} {{ background: {style.fill}; border-left: 3px solid {style.outline} }}\n"
    for place, style in STYLES.items()
)
STYLE_SHEET = f"""
body {{ font: 14px/1.45 system-ui, sans-serif; color: #1d232a; background: #fff; max-width: 1280px; margin: 0 auto;
  padding: 20px 24px 48px; overflow-wrap: anywhere }}
h1 {{ font-size: 22px; margin: 0 }}
h2 {{ font-size: 17px; margin: 28px 0 8px; border-bottom: 1px solid #d8dde3 }}
p {{ margin: 6px 0 }}
pre {{ background: #f4f6f8; padding: 8px 12px; margin: 4px 0 12px; white-space: pre-wrap }}
summary {{ cursor: pointer; margin: 10px 0 }}
.quiet {{ color: #5c6670 }}
.cards {{ display: flex; flex-wrap: wrap; gap: 12px; margin: 16px 0 8px }}
.card {{ flex: 1 1 280px; border: 1px solid #d8dde3; border-top: 4px solid #8a949e; padding: 8px 14px }}
.card > strong {{ display: block; font-size: 17px; margin-bottom: 4px }}
.card.good {{ border-top-color: #2e7d46 }}
.card.bad {{ border-top-color: #c0311a }}
.card .bar {{ margin: 3px 0; background: #f4f6f8 }}
.reason {{ padding: 4px 12px; margin: 8px 0 }}
.chip {{ padding: 2px 8px; margin-right: 8px }}
.graph {{ display: flex; align-items: flex-end; overflow-x: auto }}
.graph svg {{ flex: none }}
.rows {{ flex: 1; min-width: 860px }}
.row {{ display: grid; grid-template-columns: 3fr 1.7fr 4fr; gap: 8px; height: {ROW_HEIGHT}px; align-items: center;
  font-size: 13px; box-sizing: border-box; border-bottom: 1px solid #eef1f4 }}
.figures .row {{ grid-template-columns: 3fr 1.7fr 2.6fr 1.4fr 1.1fr 1fr .8fr }}
.row:hover {{ background: #f4f6f8 }}
.row > div {{ overflow: hidden; white-space: nowrap; text-overflow: ellipsis; padding: 0 6px }}
.row > .name {{ direction: rtl; text-align: left }}
.row.head {{ font-weight: 600; border-bottom-color: #8a949e }}
.bar {{ position: relative; isolation: isolate; padding: 0 6px; font-variant-numeric: tabular-nums }}
.bar i {{ position: absolute; z-index: -1; inset: 0 auto 0 0; background: #c5d3e0 }}
.bar.over i {{ background: #f3b27a }}
table {{ border-collapse: collapse; font-size: 13px }}
th, td {{ text-align: left; padding: 2px 16px 2px 0; border-bottom: 1px solid #eef1f4; vertical-align: top }}
{_PLACES}"""
