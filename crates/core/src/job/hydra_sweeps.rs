//! Hydra's `range()`, for the values of a grid.

use crate::limits::GRID_POINTS;

const MOST_DECIMALS: usize = 12;

/// The values that `text` stands for, if it is a range of numbers. Like Python's, it ends before its stop.
pub(super) fn range(text: &str) -> Option<Result<Vec<String>, String>> {
    let arguments = Vec::from_iter(text.strip_prefix("range(")?.strip_suffix(')')?.split(',').map(str::trim));
    let is_number =
        |argument: &&str| argument.rsplit('=').next().is_some_and(|it| it.trim().parse::<f64>().is_ok());
    arguments.iter().all(is_number).then(|| {
        values(&arguments).filter(|values| (1..=GRID_POINTS).contains(&values.len())).ok_or_else(|| {
            format!("write it like range(1,4) or range(0,1,0.25), with 1 to {GRID_POINTS} values")
        })
    })
}

/// It counts in units of the last decimal, so that no sum is rounded.
fn values(arguments: &[&str]) -> Option<Vec<String>> {
    let parts = Vec::from_iter(arguments.iter().map(|it| it.split_once('.').unwrap_or((it, ""))));
    let has_point = arguments.iter().any(|it| it.contains('.'));
    let decimals = parts.iter().map(|(_, fraction)| fraction.len().max(has_point.into())).max();
    let decimals = decimals.filter(|count| *count <= MOST_DECIMALS)?;
    let scaled =
        |(whole, fraction): &(&str, &str)| format!("{whole}{fraction:0<decimals$}").parse::<i64>().ok();
    let unit = 10_i64.pow(decimals as u32);
    let (start, stop, step) = match parts.iter().map(scaled).collect::<Option<Vec<_>>>()?[..] {
        [stop] => (0, stop, unit),
        [start, stop] => (start, stop, unit),
        [start, stop, step] if step != 0 => (start, stop, step),
        _ => return None,
    };
    let numbers = std::iter::successors(Some(start), |number| number.checked_add(step));
    let numbers = numbers.take_while(|number| if step > 0 { *number < stop } else { *number > stop });
    let show = |number: i64| {
        if has_point { format!("{:?}", number as f64 / unit as f64) } else { number.to_string() }
    };
    Some(numbers.take(GRID_POINTS + 1).map(show).collect())
}
