//! A container's requests and limits, as amounts.

use runyard_core::Invalid;
use runyard_core::job::Resources;
use runyard_core::units::{Amount, Memory, kubernetes_quantity};
use serde_json::Value;

use super::api::{Requirements, Rest};

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";

fn quantity(value: &Value) -> Option<f64> {
    kubernetes_quantity(&value.as_str().map_or_else(|| value.to_string(), String::from))
}

/// As Trainer tells them. A share of one's memory or cores is not a device.
pub fn is_gpu(name: &str) -> bool {
    let name = name.to_lowercase();
    (name.contains("gpu") && !name.contains("mem") && !name.contains("core"))
        || name.starts_with("nvidia.com/mig-")
}

fn amount(thousandths: f64) -> Option<Amount> {
    (thousandths.ceil() / 1000.0).to_string().parse().ok()
}

pub fn check(requirements: &Requirements) -> Result<(), Invalid> {
    for (side, amounts) in [("requests", &requirements.requests), ("limits", &requirements.limits)] {
        for (name, value) in amounts {
            let refuse =
                |message: String, help: &str| Err(Invalid::new(message).help(help).at(name).at(side));
            let is_counted = name == CPU || is_gpu(name);
            let Some(given) = quantity(value).filter(|given| !is_counted || amount(given * 1000.0).is_some())
            else {
                return refuse(
                    format!("{value} is not a quantity of {name}"),
                    "write it like 2, 500m or 16Gi",
                );
            };
            if requirements.limits.get(name).and_then(quantity).is_some_and(|limit| limit < given) {
                return refuse(format!("the request for {name} is above its limit"), "raise the limit");
            }
            if !name.contains('/')
                && ![CPU, MEMORY, "ephemeral-storage"].contains(&&**name)
                && !name.starts_with("hugepages-")
            {
                let known = [CPU, MEMORY, "ephemeral-storage", "nvidia.com/gpu"];
                return Err(Invalid::unknown("resource", name, known).at(name).at(side));
            }
        }
    }
    Ok(())
}

impl Requirements {
    /// What the scheduler sets aside, and what Trainer counts workers by: requests, or else limits.
    pub fn least(&self) -> Resources {
        amounts([&self.requests, &self.limits])
    }

    /// For backends that have one amount for each resource, and hold a node to it: limits, or else requests.
    pub fn most(&self) -> Resources {
        amounts([&self.limits, &self.requests])
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        let only_limited = self.limits.keys().filter(|name| !self.requests.contains_key(*name));
        self.requests.keys().chain(only_limited).map(String::as_str)
    }

    pub fn remove(&mut self, is_meant: impl Fn(&str) -> bool) {
        self.requests.retain(|name, _| !is_meant(name));
        self.limits.retain(|name, _| !is_meant(name));
    }
}

fn amounts(sides: [&Rest; 2]) -> Resources {
    let first = |is_meant: fn(&str) -> bool| {
        let meant = sides.into_iter().flatten().filter(|(name, _)| is_meant(name));
        meant.filter_map(|(_, value)| quantity(value)).find(|amount| *amount > 0.0)
    };
    // 0.07 * 1000 is a hair above 70.
    let counted = |given: f64| amount(given * 1000.0 - 1e-6);
    let mut resources = Resources::default();
    resources.cpus = first(|name| name == CPU).and_then(counted);
    resources.gpus = first(is_gpu).and_then(counted);
    resources.memory = first(|name| name == MEMORY).map(|bytes| Memory(bytes.ceil() as u64));
    resources
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_are_read_as_kubernetes_reads_them() {
        for (text, expected) in
            [("500m", 0.5), ("1k", 1e3), ("2Ki", 2048.0), ("1G", 1e9), ("1.5Gi", 1610612736.0), ("1e3", 1e3)]
        {
            assert_eq!(quantity(&json!(text)), Some(expected), "{text}");
        }
        assert_eq!(quantity(&json!(2)), Some(2.0));
        for wrong in [
            json!("4GB"),
            json!("4gi"),
            json!("1ki"),
            json!("-1"),
            json!("NaN"),
            json!(""),
            json!("é"),
            json!([1]),
        ] {
            assert_eq!(quantity(&wrong), None, "{wrong}");
        }
    }
}
