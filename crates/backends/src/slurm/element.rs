//! How the elements of a job array are named, so that each is found and cancelled like any job.

use runyard_backend::batch;

use super::script::step_name;

/// The file of an array whose element 0 is the run at place `first` in its batch.
pub(super) fn script_name(batch: &str, first: usize) -> String {
    format!("{}+{first}.sh", step_name(batch))
}

/// The name that this element's own script has, given its array's.
pub(super) fn label(script: &str, index: usize) -> Option<String> {
    let (batch, first) = script.rsplit_once(&step_name(""))?.1.strip_suffix(".sh")?.split_once('+')?;
    Some(step_name(&batch::tag(batch, first.parse::<usize>().ok()?.checked_add(index)?)))
}

/// The array of an element, or any other job itself.
pub(super) fn whole(id: &str) -> &str {
    id.split_once('_').map_or(id, |(array, _)| array)
}

/// Joins neighbouring elements into ranges, each of which scancel sends as one request.
pub(super) fn condense(ids: Vec<String>) -> Vec<String> {
    let index = |id: &str| id.split_once('_')?.1.parse::<u32>().ok();
    let follows =
        |a: &String, b: &String| whole(a) == whole(b) && index(a).is_some_and(|a| index(b) == Some(a + 1));
    let range = |ids: &[String]| match (index(&ids[0]), ids.len() as u32) {
        (Some(first), count @ 2..) => format!("{}_[{first}-{}]", whole(&ids[0]), first + count - 1),
        _ => ids[0].clone(),
    };
    ids.chunk_by(follows).map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_has_its_own_runs_tag() {
        let script = format!("/my/runyard-home/{}", script_name("abc", 1001));
        assert_eq!(label(&script, 2), Some(step_name(&batch::tag("abc", 1003))));
        assert_eq!(label("/home/ada/train.sh", 2), None);
    }

    #[test]
    fn neighbours_are_condensed() {
        let ids = ["6", "7_0", "7_1", "7_3", "8_4"].map(String::from).into();
        assert_eq!(condense(ids), ["6", "7_[0-1]", "7_3", "8_4"]);
    }
}
