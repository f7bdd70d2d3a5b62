//! The `settings!` macro. From one list of keys it generates a struct, its parser, its reload,
//! a `Debug` that omits secrets, and the rows of the reference table in the docs.

macro_rules! settings {
    (
        #[doc = $about:literal] struct $name:ident $(, with $part:ident: $part_type:ty)*;
        $(#[doc = $meaning:literal] $field:ident: $type:ty = $key:expr, $syntax:expr;)*
    ) => {
        #[doc = $about]
        #[derive(Clone, PartialEq, Eq)]
        pub(crate) struct $name {
            $(#[doc = $meaning] pub $field: $type,)*
            $(pub $part: $part_type,)*
        }

        impl $name {
            pub(super) fn resolve(resolver: &mut super::Resolver) -> Result<Self, super::SettingsError> {
                Ok(Self { $($field: resolver.resolve($key, $syntax)?,)* $($part: <$part_type>::resolve(resolver)?,)* })
            }

            /// Takes over the values that reload, and lists the other keys whose values differ.
            pub(super) fn reload(&mut self, new: &Self, awaiting_restart: &mut Vec<&'static str>) {
                $(if $key.reloads {
                    self.$field.clone_from(&new.$field);
                } else if self.$field != new.$field {
                    awaiting_restart.push($key.name);
                })*
                $(self.$part.reload(&new.$part, awaiting_restart);)*
            }

            /// Returns each key with its description and its allowed values.
            #[cfg(test)]
            pub(super) fn reference() -> Vec<(super::key::Key, &'static str, String)> {
                [$(($key, $meaning.trim(), $syntax.allowed),)*].into_iter()$(.chain(<$part_type>::reference()))*.collect()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut fields = f.debug_struct(stringify!($name));
                $(if !$key.secret {
                    fields.field(stringify!($field), &self.$field);
                })*
                $(fields.field(stringify!($part), &self.$part);)*
                fields.finish_non_exhaustive()
            }
        }
    };
}

pub(super) use settings;
