//! Where each form goes. A path that cannot be written is found before the measuring, and no file changes
//! until after.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Form;
use crate::options::Options;
use crate::verdict::Verdict;

enum Place<'a> {
    StandardOutput,
    /// It stays open, since closing a pipe would end its reader.
    Existing(&'a Path, File),
    New(&'a Path),
}

impl<'a> Place<'a> {
    fn check(path: &'a Path) -> io::Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::StandardOutput);
        }
        match OpenOptions::new().write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => File::create(path).map(|_| Self::New(path)),
            opened => opened.map(|file| Self::Existing(path, file)),
        }
    }

    fn path(&self) -> Option<&'a Path> {
        match *self {
            Self::StandardOutput => None,
            Self::Existing(path, _) | Self::New(path) => Some(path),
        }
    }

    /// The same for two names of one file.
    fn identity(&self) -> Option<(u64, u64)> {
        fs::metadata(self.path()?).ok().map(|it| (it.dev(), it.ino()))
    }

    fn open(&self) -> io::Result<Box<dyn Write + '_>> {
        Ok(match self {
            Self::StandardOutput => Box::new(io::stdout()),
            Self::Existing(_, file) if !file.metadata()?.is_file() => Box::new(file),
            Self::Existing(path, _) | Self::New(path) => Box::new(File::create(path)?),
        })
    }
}

fn complaint(path: Option<&Path>, error: &io::Error) -> String {
    format!("cannot write {}: {error}", path.map_or("its output".into(), Path::to_string_lossy))
}

/// Standard output first, so that the results are seen whatever becomes of a file.
pub struct Outputs<'a>(Vec<(Form, Place<'a>)>);

impl<'a> Outputs<'a> {
    pub fn check(options: &'a Options) -> Result<Self, String> {
        let wanted = [(Form::Json, &options.json), (Form::HeatMap, &options.svg)];
        let checked = wanted.into_iter().filter_map(|(form, path)| {
            let path = path.as_deref()?;
            Some(Place::check(path).map(|place| (form, place)).map_err(|error| complaint(Some(path), &error)))
        });
        let checked = Vec::from_iter(checked);
        let is_shared =
            matches!(&checked[..], [Ok((_, one)), Ok((_, other))] if one.identity() == other.identity());
        // A check that is interrupted must leave no empty file.
        for (_, place) in checked.iter().flatten() {
            if let Place::New(path) = place {
                let _ = fs::canonicalize(path).and_then(fs::remove_file);
            }
        }
        if is_shared {
            return Err("--json and --svg cannot go to the same place".into());
        }
        let mut outputs = checked.into_iter().collect::<Result<Vec<_>, _>>()?;
        if outputs.iter().all(|(_, place)| place.path().is_some()) {
            outputs.push((Form::Table, Place::StandardOutput));
        }
        outputs.sort_by_key(|(_, place)| place.path().is_some());
        Ok(Self(outputs))
    }

    /// Writes all that it can, and says what it cannot.
    pub fn write(&self, verdict: &Verdict<'_>, options: &Options) -> Vec<String> {
        let failures = self.0.iter().filter_map(|(form, place)| {
            let written = place.open().map(BufWriter::new).and_then(|mut out| {
                form.write(&mut out, verdict, options)?;
                out.flush()
            });
            let error = written.err().filter(|it| it.kind() != ErrorKind::BrokenPipe)?;
            Some(complaint(place.path(), &error))
        });
        failures.collect()
    }
}
