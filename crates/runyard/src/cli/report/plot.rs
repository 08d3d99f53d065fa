//! A line plot that fills any width. Only the lines are SVG, so that the labels keep their size.

use std::fmt::Write;

use maud::{Markup, html};

use super::scale::{self, Scale};

/// The style sheet has this many.
const COLOURS: usize = 6;
const SIDE: f64 = 1_000.0;

pub(super) struct Polyline<'a> {
    pub label: String,
    pub colour: usize,
    pub pieces: Vec<&'a [[f64; 2]]>,
}

pub(super) struct Plot<'a> {
    pub title: String,
    pub note: String,
    pub across: Scale,
    pub across_name: &'a str,
    pub up: Scale,
    pub lines: Vec<Polyline<'a>>,
}

/// The lowest and the highest of one coordinate.
pub(super) fn extent(lines: &[Polyline<'_>], coordinate: usize) -> (f64, f64) {
    let values =
        || lines.iter().flat_map(|line| &line.pieces).copied().flatten().map(|point| point[coordinate]);
    (values().reduce(f64::min).unwrap_or(0.0), values().reduce(f64::max).unwrap_or(0.0))
}

impl Plot<'_> {
    pub fn draw(&self) -> Markup {
        let class = |line: &Polyline<'_>| format!("colour{}", line.colour % COLOURS);
        let grid: String =
            self.up.ticks.iter().map(|(value, _)| format!("M0 {}H{SIDE}", self.down(*value))).collect();
        let widest = self.up.ticks.iter().map(|(_, label)| label.len()).max().unwrap_or(0);
        html! {
            figure {
                figcaption { b { (self.title) } " " span.quiet { (self.note) } }
                div.plot style={ "margin-left:" (widest + 1) "ch" } {
                    svg viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" role="img" aria-label=(self.title) {
                        path.grid d=(grid) {}
                        @for line in &self.lines {
                            @for piece in &line.pieces {
                                path class={ (class(line)) @if piece.len() == 1 { " dot" } } d=(self.path(piece)) {
                                    title { (line.label) }
                                }
                            }
                        }
                    }
                    @for (value, label) in &self.up.ticks {
                        span.up style={ "bottom:" (scale::percent(self.up.share(*value))) } { (label) }
                    }
                    (self.across.labels_across())
                }
                p.legend {
                    @if let ([first, .., last], true) = (&self.lines[..], self.lines.len() > COLOURS) {
                        span { (first.label) " to " (last.label) ", in changing colours" }
                    } @else {
                        @for line in &self.lines { span { i class={ "key " (class(line)) } {} (line.label) } }
                    }
                    span.axis { (self.across_name) }
                }
            }
        }
    }

    fn down(&self, value: f64) -> u32 {
        ((1.0 - self.up.share(value)) * SIDE).round() as u32
    }

    fn path(&self, points: &[[f64; 2]]) -> String {
        let mut path = String::from("M");
        for [x, y] in points {
            let _ = write!(path, "{} {} ", (self.across.share(*x) * SIDE).round() as u32, self.down(*y));
        }
        // So that a lone point has ends to round.
        path + "h0"
    }
}
