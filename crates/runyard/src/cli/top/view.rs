//! What `top` shows, and where on the screen.

use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Wrap};
use runyard_core::state::RunState;
use runyard_core::task_counts::TaskCounts;

use super::feeds::{Detail, Runs};
use super::rows;
use crate::cli::{print, summary, tasks};
use crate::{Activity, Status};

const KEYS: &str = "q quit   ↑↓ choose a run   PgUp PgDn scroll the workers";
const GAP: usize = 2;

#[derive(Default)]
pub(super) struct View {
    /// None until the first listing.
    runs: Option<Runs>,
    /// By id, since the order changes.
    chosen: Option<String>,
    detail: Option<Detail>,
    first_run: usize,
    first_worker: usize,
    /// The rows of workers that were last drawn.
    page: usize,
}

impl View {
    pub fn new(chosen: Option<String>) -> Self {
        Self { chosen, ..Self::default() }
    }

    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.runs.iter().flat_map(|runs| &runs.runs).map(|(status, _)| status)
    }

    fn place(&self) -> usize {
        self.statuses().position(|run| Some(&run.id) == self.chosen.as_ref()).unwrap_or(0)
    }

    pub fn chosen(&self) -> Option<&Status> {
        self.statuses().nth(self.place())
    }

    fn detail(&self) -> Option<&std::io::Result<Activity>> {
        self.detail
            .as_ref()
            .filter(|detail| Some(&detail.id) == self.chosen.as_ref())
            .map(|detail| &detail.activity)
    }

    pub fn take_runs(&mut self, runs: Runs) {
        self.runs = Some(runs);
        self.choose(self.place());
    }

    pub fn take_detail(&mut self, detail: Detail) {
        self.detail = Some(detail);
    }

    pub fn press(&mut self, key: KeyCode) {
        match key {
            KeyCode::Up | KeyCode::Char('k') => self.choose(self.place().saturating_sub(1)),
            KeyCode::Down | KeyCode::Char('j') => self.choose(self.place() + 1),
            KeyCode::Home | KeyCode::Char('g') => self.choose(0),
            KeyCode::End | KeyCode::Char('G') => self.choose(usize::MAX),
            KeyCode::PageUp | KeyCode::Char('b') => {
                self.first_worker = self.first_worker.saturating_sub(self.page)
            }
            KeyCode::PageDown | KeyCode::Char(' ') => self.first_worker += self.page,
            _ => {}
        }
    }

    fn choose(&mut self, place: usize) {
        let id = self.statuses().take(place.saturating_add(1)).last().map(|run| run.id.clone());
        if id.is_some() && id != self.chosen {
            (self.chosen, self.first_worker) = (id, 0);
        }
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let [body, foot] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length((frame.area().height > 2).into())])
                .areas(frame.area());
        let trouble = self.runs.as_ref().and_then(|runs| runs.trouble.as_deref());
        let trouble = trouble.map(|trouble| format!("q quit   {}", print::plain(trouble)).yellow());
        frame.render_widget(trouble.unwrap_or(KEYS.dim()), foot);
        let Some(status) = self.chosen().cloned() else {
            let empty = "There are no runs. Start one with `runyard run`, and it appears here.";
            let words = if self.runs.is_some() { empty } else { "Looking for runs..." };
            return frame.render_widget(Paragraph::new(words).wrap(Wrap { trim: true }), body);
        };
        let height = usize::from(body.height);
        let runs_height = (self.statuses().count() + 1).min((height / 4).max(2)) as u16;
        let [runs, rest] =
            Layout::vertical([Constraint::Length(runs_height), Constraint::Fill(1)]).areas(body);
        self.draw_runs(frame, runs);
        let rest = status.tasks.as_ref().map_or(rest, |task_counts| draw_tasks(frame, rest, task_counts));

        let activity = self.detail().and_then(|detail| detail.as_ref().ok());
        let workers = activity.map(rows::nodes).unwrap_or_default();
        let output: Vec<String> =
            activity.iter().flat_map(|activity| &activity.output).map(rows::output).collect();
        let mut notes: Vec<String> = status.cause.iter().map(|cause| format!("cause: {cause}")).collect();
        let advice = status.cause.as_ref().and_then(|cause| summary::advice(cause, &status));
        notes.extend(advice.map(|advice| format!("help: {advice}")));
        notes.extend(
            self.detail().and_then(|detail| detail.as_ref().err()).map(|error| format!("error: {error}")),
        );
        let width = usize::from(rest.width.max(1));
        let wanted = match workers.len() {
            0 => notes.iter().map(|note| note.len() / width + 1).sum::<usize>() + 1,
            rows => rows + 2,
        };
        // Output gets a third of the room, or as much of that as it fills.
        let room = usize::from(rest.height);
        let middle_height = wanted.min(room - (room / 3).min(output.len() + 1)) as u16;
        let [middle, bottom] =
            Layout::vertical([Constraint::Length(middle_height), Constraint::Fill(1)]).areas(rest);

        let block = section(&summary::headline(&status));
        if workers.is_empty() {
            let notes = Vec::from_iter(notes.iter().map(|note| Line::from(print::plain(note))));
            frame.render_widget(Paragraph::new(notes).wrap(Wrap { trim: true }).block(block), middle);
        } else {
            self.draw_workers(frame, middle, block, &workers);
        }
        let skipped = output.len().saturating_sub(usize::from(bottom.height.saturating_sub(1)));
        let output = Vec::from_iter(output.into_iter().skip(skipped).map(Line::from));
        frame.render_widget(Paragraph::new(output).block(section("Latest output")), bottom);
    }

    fn draw_runs(&mut self, frame: &mut Frame<'_>, area: Rect) {
        let (place, room) = (self.place(), usize::from(area.height.saturating_sub(1)).max(1));
        self.first_run = self.first_run.clamp((place + 1).saturating_sub(room), place);
        let shown = self.runs.iter().flat_map(|runs| &runs.runs).enumerate().skip(self.first_run).take(room);
        let rows = shown.map(|(at, (status, total))| {
            // The chosen run's figures are newer than the listing's.
            let newer = self.detail().filter(|_| at == place).and_then(|detail| detail.as_ref().ok()?.total);
            let style = match status.state {
                RunState::Running => Style::new().fg(Color::Green),
                RunState::Pending => Style::new().fg(Color::Yellow),
                RunState::Failed | RunState::Lost => Style::new().fg(Color::Red),
                RunState::Succeeded | RunState::Cancelled => Style::new(),
            };
            let mut row = rows::run(status, newer.or(*total));
            row[0].insert_str(0, if at == place { "> " } else { "  " });
            (row, if at == place { style.reversed() } else { style })
        });
        let mut lines = table(rows::RUNS, &rows.collect::<Vec<_>>());
        lines.drain(..usize::from(area.height == 1));
        frame.render_widget(Paragraph::new(lines), area);
    }

    fn draw_workers(&mut self, frame: &mut Frame<'_>, area: Rect, mut block: Block<'_>, all: &[[String; 7]]) {
        self.page = usize::from(area.height.saturating_sub(2)).max(1);
        self.first_worker = self.first_worker.min(all.len().saturating_sub(self.page));
        let shown = &all[self.first_worker..all.len().min(self.first_worker + self.page)];
        if shown.len() < all.len() {
            let (first, last) = (self.first_worker + 1, self.first_worker + shown.len());
            block =
                block.title(Line::from(format!(" rows {first}-{last} of {} ", all.len())).right_aligned());
        }
        let styled = |row: &[String; 7]| {
            (row.clone(), if row[0].starts_with(rows::INDENT) { Style::new() } else { Style::new().bold() })
        };
        let lines = table(rows::NODES, &shown.iter().map(styled).collect::<Vec<_>>());
        frame.render_widget(Paragraph::new(lines).block(block), area);
    }
}

/// Takes at most a third of `area`, and returns the rest.
fn draw_tasks(frame: &mut Frame<'_>, area: Rect, task_counts: &TaskCounts) -> Rect {
    let rows = Vec::from_iter(task_counts.stages.iter().map(|stage| (tasks::stage_row(stage), Style::new())));
    let mut lines = table(tasks::STAGES, &rows);
    lines.extend(tasks::failures(task_counts, false).into_iter().map(|line| Line::from(line).red()));
    let height = (lines.len() as u16 + 1).min(area.height / 3);
    let [own, rest] = Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(area);
    frame.render_widget(Paragraph::new(lines).block(section("Tasks")), own);
    rest
}

fn section(title: &str) -> Block<'static> {
    let title = format!("{} ", print::plain(title)).bold().not_dim();
    Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title)
}

/// Columns that no row fills are left out. A narrow screen cuts off the last ones, where a `Table` would squeeze all.
fn table<const N: usize>(header: [&str; N], rows: &[([String; N], Style)]) -> Vec<Line<'static>> {
    let width_of = |cell: &str| Span::raw(print::plain(cell)).width();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|(row, _)| width_of(&row[column])).max().unwrap_or(0);
        if widest == 0 { 0 } else { widest.max(header[column].len()) + GAP }
    });
    let line = |(row, style): &([String; N], Style)| {
        let cells = row.iter().zip(widths).filter(|(_, width)| *width > 0);
        let padded = cells.map(|(cell, width)| print::plain(cell) + &" ".repeat(width - width_of(cell)));
        Line::styled(padded.collect::<String>(), *style)
    };
    [&(header.map(String::from), Style::new().dim())].into_iter().chain(rows).map(line).collect()
}
