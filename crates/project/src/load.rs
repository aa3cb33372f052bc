//! Reading a project's folder.

use std::fs;
use std::path::{Path, PathBuf};

use crate::document::Document;
use crate::validate::{check_header, check_name, check_schema_name, check_settings};
use crate::{BrokenModel, Header, Model, Project, ProjectError, Settings, TestCase, Variables};

pub const SETTINGS_FILE: &str = "lakefeed.yaml";
const HEADER_START: &str = "/*---";
const HEADER_END: &str = "---*/";

impl Project {
    /// Reads the settings and the models. `env` names an overlay, `lakefeed.<env>.yaml`.
    ///
    /// A model file that cannot be read goes to `broken_models`, and the others still load.
    pub fn load(folder: impl AsRef<Path>, env: Option<&str>) -> Result<Self, ProjectError> {
        let folder = folder.as_ref();
        let found = folder.canonicalize().ok().filter(|root| root.join(SETTINGS_FILE).exists());
        let root = found.ok_or_else(|| {
            let message =
                "not found; name the project with -C DIR, or make one with `lakefeed init`";
            ProjectError::new(folder.join(SETTINGS_FILE), None, message)
        })?;
        let settings = read_settings(&root, env)?;
        let env = env.map(str::to_owned);
        let mut project = Self { root, env, settings, models: vec![], broken_models: vec![] };
        for file in files_below(&project.root, Path::new("models"), &["sql"])? {
            let name = model_name(&file);
            match project.read_model(&name, &file) {
                Ok(model) => project.models.push(model),
                Err(error) => project.broken_models.push(BrokenModel { name, error }),
            }
        }
        project.models.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(project)
    }

    /// The same project as its files are now.
    pub fn reload(&self) -> Result<Self, ProjectError> {
        Self::load(&self.root, self.env.as_deref())
    }

    /// Reads `tests/*.yaml`.
    pub fn tests(&self) -> Result<Vec<TestCase>, ProjectError> {
        let mut all = Vec::new();
        for file in files_below(&self.root, Path::new("tests"), &["yaml", "yml"])? {
            let document = Document::parse(&file, &read_text(&self.root, &file)?)?;
            let is_list = document.value.is_array();
            let cases: Vec<TestCase> =
                if is_list { document.read()? } else { vec![document.read()?] };
            for (number, mut case) in (1..).zip(cases) {
                if case.name.is_empty() {
                    let stem = stem(&file);
                    case.name = if is_list { format!("{stem} {number}") } else { stem };
                }
                all.push(TestCase { file: file.clone(), ..case });
            }
        }
        Ok(all)
    }

    fn read_model(&self, name: &str, file: &Path) -> Result<Model, ProjectError> {
        self.check_model_name(name).map_err(|message| ProjectError::new(file, None, message))?;
        Model::parse(name, file, &read_text(&self.root, file)?)
    }

    fn check_model_name(&self, name: &str) -> Result<(), String> {
        let (schema, table) =
            name.split_once('.').ok_or("a model belongs at models/<schema>/<name>.sql")?;
        check_schema_name(schema)?;
        check_name(table)?;
        if let Some(other) = self.models.iter().find(|model| model.name == name) {
            return Err(format!("{} defines {name} too", other.file.display()));
        }
        let mut sources = self.settings.sources.iter();
        match sources.find(|(source, settings)| settings.tables(source).iter().any(|t| t == name)) {
            Some((source, _)) => Err(format!("the source `{source}` fills {name} already")),
            None => Ok(()),
        }
    }
}

impl Model {
    /// Splits the text of a model file into its header and its SQL.
    pub fn parse(name: &str, file: &Path, text: &str) -> Result<Self, ProjectError> {
        let (mut header, mut sql) = (Header::default(), text);
        if let Some(start) = header_start(text) {
            let lines_above = text[..start].matches('\n').count();
            let (yaml, rest) =
                text[start + HEADER_START.len()..].split_once(HEADER_END).ok_or_else(|| {
                    let message = format!("the header has no closing {HEADER_END}");
                    ProjectError::new(file, Some(lines_above + 1), message)
                })?;
            // Padded, so that the parser counts lines as the file does.
            let document = Document::parse(file, &("\n".repeat(lines_above) + yaml))?;
            header = document.read()?;
            check_header(&header).map_err(|mistake| document.error(mistake))?;
            sql = rest.strip_prefix("\r\n").or(rest.strip_prefix('\n')).unwrap_or(rest);
        }
        let sql_line = text[..text.len() - sql.len()].matches('\n').count() + 1;
        if sql.trim().is_empty() {
            return Err(ProjectError::new(file, Some(sql_line), "the file holds no SELECT"));
        }
        // Taken for a comment, a misplaced header would silently switch off its checks.
        if let Some(index) = sql.lines().position(|line| line.trim() == HEADER_START) {
            let message = "a model has one header, which must come before its SQL";
            return Err(ProjectError::new(file, Some(sql_line + index), message));
        }
        Ok(Self { name: name.into(), file: file.into(), header, sql: sql.into(), sql_line })
    }
}

/// Where the header begins, after any blank lines and `--` comments.
fn header_start(text: &str) -> Option<usize> {
    let mut rest = text.trim_start();
    while rest.starts_with("--") {
        rest = rest.split_once('\n')?.1.trim_start();
    }
    let is_ruler = rest.strip_prefix(HEADER_START)?.starts_with('-');
    (!is_ruler).then_some(text.len() - rest.len())
}

fn read_settings(root: &Path, env: Option<&str>) -> Result<Settings, ProjectError> {
    let parse = |file: &str| Document::parse(file.as_ref(), &read_text(root, file.as_ref())?);
    let mut document = parse(SETTINGS_FILE)?;
    if let Some(env) = env {
        document.overlay(parse(&format!("lakefeed.{env}.yaml"))?);
    }
    let mut filled = Vec::new();
    let expanded = Variables::load(root)?.expand(&mut document.value, &[], &mut filled);
    expanded.map_err(|mistake| document.error(mistake))?;
    let checked = document.read().and_then(|settings| {
        check_settings(&settings).map_err(|mistake| document.error(mistake))?;
        Ok(settings)
    });
    let mut settings: Settings = checked.map_err(|mut error| {
        // What came from the environment may be a secret.
        for (full, written) in &filled {
            error.message = error.message.replace(&format!("`{full}`"), &format!("`{written}`"));
        }
        error
    })?;
    if settings.name.is_empty() {
        settings.name = root.file_name().unwrap_or_default().to_string_lossy().into();
    }
    Ok(settings)
}

/// Folders between the schema's and the file only group files.
fn model_name(file: &Path) -> String {
    match file.parent().and_then(|folder| folder.iter().nth(1)) {
        Some(schema) => format!("{}.{}", schema.to_string_lossy(), stem(file)),
        None => stem(file),
    }
}

fn stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into()
}

fn read_text(root: &Path, file: &Path) -> Result<String, ProjectError> {
    let text = fs::read_to_string(root.join(file)).map_err(|e| ProjectError::new(file, None, e))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Relative to `root` and in order, without hidden ones such as an editor's.
fn files_below(root: &Path, folder: &Path, endings: &[&str]) -> Result<Vec<PathBuf>, ProjectError> {
    let mut files = Vec::new();
    if !root.join(folder).exists() {
        return Ok(files);
    }
    let unreadable = |error| ProjectError::new(folder, None, error);
    for entry in fs::read_dir(root.join(folder)).map_err(unreadable)? {
        let name = entry.map_err(unreadable)?.file_name();
        let path = folder.join(&name);
        if name.as_encoded_bytes().starts_with(b".") {
            continue;
        } else if root.join(&path).is_dir() {
            files.extend(files_below(root, &path, endings)?);
        } else if endings.iter().any(|ending| path.extension() == Some(ending.as_ref())) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
