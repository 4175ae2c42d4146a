"""Show the summaries that `analysis` computes: as tables, as plots and as an HTML page.

Nothing here computes a statistic. The modules fall into three groups:

- Tables of text, which both the terminal and the page show. `formatting.py` and `table.py` are the
  building blocks, and the modules that end in `_tables.py` make the tables. `ranking.py` makes the
  leaderboard, `paper.py` writes Markdown and LaTeX, and `flat.py` writes CSV.
- Plots, in `plots.py`, `token_plots.py`, `grid_plots.py` and `variant_plots.py`. They share the
  style and the layout of `canvas.py`.
- The page of `eagle report`, which `page.py` puts together from the tables, the plots and the
  answers of `transcripts.py`.
"""
