//! A team file: which cluster is in use, and that cluster's site.

use indexmap::IndexMap;

use super::interpolate::Interpolator;
use super::settings::{KEYS, RUNTIMES};
use super::tree::{Content, YamlNode, normal};
use super::{DEFAULT, Machine, Site, detect};
use crate::Invalid;
use crate::yaml::Source;

/// Where each of a site's values came from, such as `team.yaml:4` or a variable's name.
pub type Origins = IndexMap<String, String>;

#[derive(Debug, Clone)]
pub struct Team {
    source: Source,
    root: YamlNode,
}

impl Team {
    pub fn parse(source: Source) -> Result<Self, Invalid> {
        let team = Self { root: YamlNode::parse(&source)?, source };
        let is_setting = |key: &str| KEYS.contains(&normal(key).as_str());
        let clusters = team.clusters();
        let needs_none = matches!(team.root.content, Content::Null)
            || team
                .root
                .entries()
                .is_ok_and(|entries| matches!(entries[..], [(key, _)] if normal(key) == RUNTIMES));
        if !needs_none && clusters.iter().all(|name| is_setting(name)) {
            return Err(Invalid::new(format!("{} names no cluster", team.source.name()))
                .help("put the settings below a cluster's name, like `default: {backend: slurm}`"));
        }
        Ok(team)
    }

    /// Other keys at the top hold values for interpolations.
    pub fn clusters(&self) -> Vec<&str> {
        let entries = self.root.entries().unwrap_or_default().into_iter();
        let clusters = entries.filter(|(name, node)| node.entries().is_ok() && normal(name) != RUNTIMES);
        clusters.map(|(name, _)| name).collect()
    }

    /// With the cluster's name and their key, as the file spells them.
    fn rules_for(&self, cluster: &str) -> Option<(&str, &str, &YamlNode)> {
        let (name, entry) = self.root.entry_like(cluster)?;
        entry.entry_like("detect").map(|(key, rules)| (name, key, rules))
    }

    /// None if the cluster has no rules.
    pub fn is_detected(&self, cluster: &str, machine: &dyn Machine) -> Result<Option<bool>, Invalid> {
        let Some((name, key, rules)) = self.rules_for(cluster) else { return Ok(None) };
        // A rule that needs a variable which this machine lacks is about another machine.
        let resolved = Interpolator::new(&self.root, machine).resolve(rules, &[name, key].map(String::from));
        let matches = detect::matches(resolved.as_ref().unwrap_or(rules), machine);
        matches.map(Some).map_err(|invalid| self.locate(invalid.at(key).at(name)))
    }

    /// The cluster that this machine is in, and how that is known.
    pub fn detect(&self, machine: &dyn Machine) -> Result<(&str, String), Invalid> {
        let mut has_rules = false;
        for name in self.clusters() {
            let Some((_, _, rules)) = self.rules_for(name) else { continue };
            has_rules = true;
            if self.is_detected(name, machine)? == Some(true) {
                return Ok((name, format!("detected by {}", self.line_of(rules))));
            }
        }
        let guessed = (detect::AUDIOCRAFT_CLUSTERS.into_iter())
            .filter(|name| !has_rules && self.root.entry_like(name).is_some())
            .find(|name| detect::is_audiocraft_cluster(name, machine));
        match (guessed, self.clusters()) {
            (Some(name), _) => Ok((name, "detected by AudioCraft's rules".to_owned())),
            (None, clusters) if clusters.is_empty() || self.root.entry_like(DEFAULT).is_some() => {
                Ok((DEFAULT, "no other was detected".to_owned()))
            }
            (None, clusters) => Err(Invalid::new(format!(
                "this machine is in none of the clusters of {}, which has no `{DEFAULT}`",
                self.source.name()
            ))
            .help(format!(
                "add `{DEFAULT}: {{}}` to it, or give --cluster or RUNYARD_CLUSTER one of: {}",
                clusters.join(", ")
            ))),
        }
    }

    /// Fills in `site` from its cluster's entry, and no other is resolved. Returns warnings.
    ///
    /// A key that `origins` has already is left as it is.
    pub fn read(
        &self,
        site: &mut Site,
        origins: &mut Origins,
        machine: &dyn Machine,
    ) -> Result<Vec<String>, Invalid> {
        site.file = Some(self.source.name().to_owned());
        let mut interpolator = Interpolator::new(&self.root, machine);
        let shared = self.root.entry_like(RUNTIMES);
        if let Some((spelled, node)) = shared {
            let resolved =
                interpolator.resolve(node, &[spelled.to_owned()]).map_err(|invalid| self.locate(invalid))?;
            site.set(RUNTIMES, &resolved, machine).map_err(|invalid| self.locate(invalid.at(spelled)))?;
        }
        let warnings = self.read_cluster(site, origins, interpolator, machine)?;
        if let Some((_, node)) = shared {
            origins.entry(RUNTIMES.to_owned()).or_insert_with(|| self.line_of(node));
        }
        Ok(warnings)
    }

    /// One key of a cluster's entry. The others may need variables that only its own machines have.
    pub fn text_of(
        &self,
        cluster: &str,
        key: &str,
        machine: &dyn Machine,
    ) -> Result<Option<String>, Invalid> {
        let found = self
            .root
            .entry_like(cluster)
            .and_then(|(cluster, entry)| Some((cluster, entry.entry_like(key)?)));
        let Some((cluster, (key, node))) = found else { return Ok(None) };
        let resolved =
            Interpolator::new(&self.root, machine).resolve(node, &[cluster, key].map(String::from));
        let text = resolved.map_err(|invalid| self.locate(invalid))?;
        let text = text.text().map_err(|invalid| self.locate(invalid.at(key).at(cluster)))?.trim();
        Ok((!text.is_empty()).then(|| text.to_owned()))
    }

    fn read_cluster(
        &self,
        site: &mut Site,
        origins: &mut Origins,
        mut interpolator: Interpolator<'_>,
        machine: &dyn Machine,
    ) -> Result<Vec<String>, Invalid> {
        let clusters = self.clusters();
        let Some((cluster, entry)) =
            self.root.entry_like(&site.cluster).filter(|(name, _)| clusters.contains(name))
        else {
            if clusters.is_empty() && site.cluster == DEFAULT {
                return Ok(Vec::new());
            }
            let help = match &clusters[..] {
                [] => "add it: the file is empty".to_owned(),
                _ => format!("use one of: {}", clusters.join(", ")),
            };
            return Err(
                Invalid::new(format!("{} has no cluster `{}`", self.source.name(), site.cluster)).help(help)
            );
        };
        cluster.clone_into(&mut site.cluster);
        let mut unknown = Vec::new();
        for (spelled, node) in entry.entries()? {
            let place = vec![cluster.to_owned(), spelled.to_owned()];
            let key = match normal(spelled).as_str() {
                "detect" => continue,
                // A file that AudioCraft reads too may have both.
                "dora_dir" if entry.entry_like("runs_dir").is_some() => continue,
                "dora_dir" => "runs_dir".to_owned(),
                key if KEYS.contains(&key) => key.to_owned(),
                _ => {
                    unknown.push((place, node));
                    continue;
                }
            };
            if !origins.contains_key(&key) {
                let resolved = interpolator.resolve(node, &place).map_err(|invalid| self.locate(invalid))?;
                site.set(&key, &resolved, machine)
                    .map_err(|invalid| self.locate(invalid.at(spelled).at(cluster)))?;
                origins.insert(key, self.line_of(node));
            }
        }
        unknown.retain(|(place, _)| !interpolator.referenced.contains(place));
        unknown.into_iter().map(|(place, node)| self.judge_unknown(&place[0], &place[1], node)).collect()
    }

    /// Other tools read the same file, so only what looks like a slip is an error.
    fn judge_unknown(&self, cluster: &str, key: &str, node: &YamlNode) -> Result<String, Invalid> {
        let is_meant = |known: &&str| strsim::damerau_levenshtein(known, &normal(key)) <= 1 + known.len() / 8;
        match KEYS.into_iter().find(is_meant) {
            Some(meant) => Err(self.locate(Invalid::unknown("key", key, [meant]).at(key).at(cluster))),
            None => Ok(format!("{}: `{key}` is no setting of a site, and is not used", self.line_of(node))),
        }
    }

    /// Like [`Self::locate`], for an error whose field starts at one of `cluster`'s settings.
    pub fn locate_in(&self, cluster: &str, invalid: Invalid) -> Invalid {
        let own = |name| self.root.entry_like(cluster)?.1.entry_like(RUNTIMES)?.1.entry_like(name);
        match &invalid.field[..] {
            [key, name, ..] if key == RUNTIMES && own(name).is_none() => self.locate(invalid),
            _ => self.locate(invalid.at(cluster)),
        }
    }

    /// Adds the key and the line to an error whose field starts at the top of the file.
    pub fn locate(&self, mut invalid: Invalid) -> Invalid {
        let (mut node, mut keys) = (&self.root, Vec::new());
        for key in &invalid.field {
            let Some((key, below)) = node.entry_like(key).or(node.child(key).map(|item| (&**key, item)))
            else {
                break;
            };
            node = below;
            keys.push(key);
        }
        invalid.message = format!("{}: {}", keys.join("."), invalid.message);
        // The line may hold a secret's value.
        let is_secret = keys.get(1).is_some_and(|key| normal(key) == "secrets");
        invalid.excerpt = self
            .source
            .excerpt(node.location)
            .filter(|_| !is_secret)
            .or(Some(format!(" --> {}", self.line_of(node))));
        invalid
    }

    fn line_of(&self, node: &YamlNode) -> String {
        format!("{}:{}", self.source.name(), node.location.line())
    }
}
