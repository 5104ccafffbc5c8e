"""Telling identifiers, names, postcodes and dates from measurements, by name or by value."""

import re
import unicodedata
from typing import Literal

import numpy as np

from bayesfed.data.tables.column import Floats, Ints
from bayesfed.data.tables.text import fold

Unusable = Literal["identifier", "date"]

# Patterns for names are matched against `_words`: lower case, no accents, single spaces.
_WHO = (
    "patient|pat|pt|subject|subj|usubj|person|pers|participant|respondent|resp|record|rec|case|row"
    "|sample|specimen|study|user|customer|cust|client|member|employee|student|household|hh|account"
    "|encounter|accession|chart|serial|nhs|patienten|fall|paciente|paziente|dossier|kunden"
)
_IDENTIFIER = re.compile(
    r"(.* )?(id|ids|uid|uuid|guid|mrn|ssn|identifier|identifiant|identificador|barcode|seqn|pesel"
    r"|personnummer|e ?mail|e ?mail address)( \d+)?|id .*|unnamed \d+|row ?names?"
    rf"|(.* )?({_WHO}) ?(id|no|nr|num|number|nummer|key)|({_WHO}) ?code"
    rf"|(id|n|no|nr|num|numero|codigo|codice) ?(de |du |del )?({_WHO})"
    r"|patient|subject|person|participant|record|case|row|id(num|no|nr|code)"
    r"|(.* )?(phone|telephone|telefon|telefono|mobile|passport) (no|nr|number)"
    r"|.*(编号|患者番号|номер (карты|пациента))"
)
_ROLE = "patient|pat|pt|subject|person|participant|customer|client|mother|father|child|doctor"
_PERSON = re.compile(
    rf"(.* )?((first|last|given|family|middle|maiden|full|sur|fore|nick|user|[fl]|{_ROLE})( ?s)?"
    r" ?name|nachname|vorname|familienname|patientenname|prenom|nom de famille|apellidos?|cognome"
    r"|sobrenome|apelido|achternaam|voornaam|efternamn|fornamn|efternavn|etternavn|fornavn|sukunimi"
    r"|etunimi|nazwisko|imie|prijmeni|jmeno|vezeteknev|soyadi?|фамилия|имя|отчество|фио|прізвище"
    r"|επωνυμο|initials)( .*)?"
    rf"|(name|nom|nombre|nome|naam|namn|navn|nimi|ονομα)( (of|de|du|del|do|des))?"
    rf"( ({_ROLE}|{_WHO}|complet[oa]?|first|last))?"
    r"|(.* )?(street|home|postal) address|address|adresse|direccion|indirizzo"
    r"|.*(姓名|氏名|名前|성명|이름)|姓|الاسم"
)
_POSTCODE = re.compile(
    r"(.* )?(zip|zip ?code|zcta|post ?code|postal|postal ?code|plz|postleitzahl|code ?postal"
    r"|codigo ?postal|cod ?postal|codice ?postale|postnummer|postnr|postinumero|kod ?pocztowy"
    r"|pin ?code|eircode|posta ?kodu|iranyitoszam|почтовыи индекс)( .*)?"
    r"|.*(郵便番号|邮编|邮政编码|우편번호)"
)
_MAYBE_POSTCODE = re.compile(r"(.* )?(cp|cap|cep|npa|psc|индекс)")
"""Also chest pain and a capsule, so the values must be as long as a postcode."""
_DATE = re.compile(
    r"(.* )?(?<!to )(date|datetime|timestamp|dob|dod|dt|dtc|dat|fecha|дата|tarihi?|pvm|dato)( .*)?"
    r"|.*(?<!up)(?<!to )(date|datum|dato|日期|年月日|日付)"
)
_EVENT = re.compile(
    r".*(dt\b|dat\b|\bdata d|(admi(t|ssion)|discharge|visit|birth|death|enrol+ment)(?!s)|born|onset"
    r"|diagnos|created|updated|aufnahme|entlassung|geburt|naissance|nacimiento|ingreso).*"
)
_MEASURE = re.compile(
    r".*(cost|price|charge(?<!discharge)|fee|income|salary|wage|pay|earn|amount|total|sales|revenue"
    r"|value|count(?!r|y)|population|budget|spend|balance|volume|weight|area|miles|gdp|rate|days"
    r"|duration|pressure|platelet|gehalt|lohn|einkommen|kosten|preis|salaire|revenu|prix|sueldo"
    r"|salario|precio|reddito).*|(.* )?(pop|usd|eur|n|km|kg|g|ms|age)( .*)?"
)
"""A name that speaks of an amount outweighs values that only happen to look like codes."""
_STEPS = re.compile(r"(.* )?(t|time|trend|period|hour|day|week|month|quarter|rank)( .*)?")
"""Amounts that count up by one, as a row number does."""

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_TEXT = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d{{2,4}}|\d{{8}}(?=t)"
    rf"|\d\d?(st|nd|rd|th)?[-/ ]?{_MONTH}[-/ ]?\d{{2,4}}|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}}"
    r"|\d\d?\.?[- ](de )?[^\W\d]{3,10}\.?[- ](de )?(19|20)\d\d"
    r"|\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]"
    rf"|[a-z]+,? (\d\d? {_MONTH}|{_MONTH} \d\d?),? \d{{4}})([ t,:].*)?"
)
_PERSONAL_TEXT = re.compile(
    r"\S+@\S+\.\w+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{3}-\d\d-\d{4}"  # mail, UUID, SSN
    r"|\+\d[\d ()-]{8,}|\(?\d{3}\)?[ -]\d{3}-\d{4}"  # telephone
    r"|[a-z]{1,2}\d[a-z\d]? ?\d[a-z]{2}|[a-z]\d[a-z] ?\d[a-z]\d|\d{5}-\d{3,4}"  # postcodes
    r"|(.*, )?(mr|mrs|ms|miss|dr|herr|frau|mme|sra?)\.? [^\W\d].*"
)
_COMMON_NAMES = frozenset(
    """
    smith johnson williams jones miller davis wilson taylor thomas moore martin lee thompson harris
    clark lewis walker hall allen wright evans roberts murphy kelly brown garcia silva santos
    oliveira souza pereira costa muller mueller schmidt schneider fischer weber meyer wagner becker
    schulz bernard dubois durand petit moreau leroy rossi russo ferrari esposito bianchi romano
    nowak kowalczyk novak wang li zhang liu chen yang huang zhao wu zhou kim park choi nguyen tran
    pham sato suzuki takahashi tanaka watanabe singh kumar patel sharma khan ali ahmed hassan
    mohamed yilmaz kaya cohen james john robert michael william david richard joseph peter paul mary
    patricia jennifer linda elizabeth susan sarah anna maria emma alice bob laura jose juan carlos
    luis ana hans pierre jean marie sophie giuseppe ivan olga fatima
    """.split()  # noqa: SIM905 (a list would be a hundred lines)
)
_PATRONYMIC = re.compile(r"[^\W\d]{2,}(son|sen|ez|sk[iy]|ska|[oe]va?|enko|escu|mann|[ое]ва?)")
_SERIAL = re.compile(r"([^\W\d]*[-_ ]?)\d[\d_-]{2,}")
_HEX = re.compile(r"(0x)?[0-9a-f]{6,}")

_SAMPLE = 200
"""Labels enough to tell a majority, in a column that may have millions."""
_SAMPLED_NUMBERS = 2000
"""Enough that amounts do not all pass for dates by chance."""
_FEW = 10
"""Up to this many different values are more likely arms or wards than people."""
_MANY = 20
"""With more, a pattern in the values is no accident."""
_YEARS = (1500, 2100)
"""A column of years is an amount, though they follow one another as serial numbers do."""
_SERIAL_DAYS = (7_000, 73_000)
"""A spreadsheet's count of days, from 1919 to 2099."""
_DATE_NUMBERS = (_SERIAL_DAYS, (19_000_101, 21_001_231), (1e8, 4e9), (1e11, 4e12))
"""Those days, YYYYMMDD, and seconds or milliseconds since 1970."""
_RECENT_DAYS = (32_874, 49_310)
"""From 1990 to 2034: so narrow a band that amounts seldom stay inside it."""
_RECENT_SECONDS = (6.3e8, 2.1e9)
"""The same years, in seconds since 1970."""
_HOUR = 3600
"""Records span more time than this. Numbers that span less are measurements with a large offset."""
_REPEATS = 8
"""Were this many repeats due among measurements, the chance of none would be 1 in 3,000."""
_LONG = 7
"""Digits. Amounts this large differ in length, or are rounded."""
_FLAT = 0.36
"""The middle half's share of the range: a half if numbers are dealt out, a quarter in a bell."""


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=\d)|[\W_]+", " ", name)
    letters = unicodedata.normalize("NFD", fold(spaced))
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", letters))


def named_as_identifier(name: str) -> bool:
    words = _words(name)
    return any(pattern.fullmatch(words) for pattern in (_IDENTIFIER, _PERSON, _POSTCODE))


def among_numbers(name: str, values: Floats, padded: bool) -> Unusable | None:
    """What a column's `values`, in the file's order, are if not amounts.

    `padded` says that some were written with leading zeros.
    """
    if not len(values):
        return None
    words, middle = _words(name), float(np.median(_sampled(values)))
    whole = bool((values == np.round(values)).all())
    measure = bool(_MEASURE.fullmatch(words))
    if _DATE.fullmatch(words) and any(low < middle < high for low, high in _DATE_NUMBERS):
        return "date"
    event = bool(_EVENT.fullmatch(words) or _DATE.fullmatch(words))
    named = measure or _POSTCODE.fullmatch(words) or _IDENTIFIER.fullmatch(words)
    if not named and middle > _SERIAL_DAYS[0] and _are_dates(values, whole, event):
        return "date"
    if not whole:
        return None
    distinct = np.unique(values)
    if _POSTCODE.fullmatch(words) or _MAYBE_POSTCODE.fullmatch(words):
        least = 1000 if _MAYBE_POSTCODE.fullmatch(words) else _FEW
        if middle >= least and not measure and not (least > _FEW and _rounded(distinct)):
            return "identifier"
    if _IDENTIFIER.fullmatch(words) and (len(distinct) > _FEW or middle >= 1000):
        return "identifier"
    if measure or distinct[0] < 0 or _YEARS[0] <= distinct[0] <= distinct[-1] <= _YEARS[1]:
        return None
    if padded and len(distinct) > 2 and middle >= 1000:
        return "identifier"
    serial = not _STEPS.fullmatch(words) and _are_serial_numbers(values, distinct)
    return "identifier" if serial else None


def among_words(name: str, labels: list[str]) -> Unusable | None:
    """What a column's different `labels` are, if not categories."""
    sample = [fold(label) for label in labels[:: len(labels) // _SAMPLE + 1]]

    def mostly(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.fullmatch(label)) for label in sample) > len(sample)

    words = _words(name)
    if mostly(_DATE_TEXT) or (_DATE.fullmatch(words) and mostly(re.compile(r".*\d\d.*[-/ ].*"))):
        return "date"
    # Two labels under such a name are a flag, as in "patient: yes".
    if (len(labels) > 2 and named_as_identifier(name)) or mostly(_PERSONAL_TEXT):
        return "identifier"
    if _PERSON.fullmatch(words) or (_POSTCODE.fullmatch(words) and mostly(re.compile(r".*\d.*"))):
        return "identifier"
    if _are_names(sample) or (len(labels) > _FEW and mostly(_HEX) and not mostly(_SERIAL)):
        return "identifier"
    # P001, P002 and so on. Codes of diagnoses begin with different letters.
    prefixes = {match and match[1] for match in map(_SERIAL.fullmatch, sample)}
    return "identifier" if len(labels) > _MANY and len(prefixes) == 1 and all(prefixes) else None


def are_codes(words: list[str]) -> bool:
    """Whether the words in a column of numbers show that all its cells are hexadecimal codes."""
    sample = words[:_SAMPLE]
    return len(sample) > _FEW and all(_HEX.fullmatch(fold(word)) for word in sample)


def _are_names(labels: list[str]) -> bool:
    """A third must be known names, which is many more than among places, drugs or trades."""
    known = sum(
        any(word in _COMMON_NAMES or _PATRONYMIC.fullmatch(word) for word in _words(label).split())
        for label in labels
    )
    return known > 2 and 3 * known >= len(labels)


def _sampled(values: Floats) -> Floats:
    return values[:: len(values) // _SAMPLED_NUMBERS + 1]


def _rounded(distinct: Floats) -> bool:
    """Amounts are often given in tens, or lose their last bits. Codes end in any digit."""
    return bool(
        (distinct % 10 == 0).mean() > 0.5 or (len(distinct) > _MANY and not (distinct % 2).any())
    )


def _are_dates(values: Floats, whole: bool, event: bool) -> bool:
    """Whether nearly all values are dates in one notation. `event` says that the name hints so."""
    sample = np.unique(_sampled(values))
    # The ends may be codes for "unknown".
    sample = sample[1:-1] if len(sample) > _FEW else sample
    if len(sample) < (3 if event else _FEW - 2):
        return False

    def within(low: float, high: float) -> bool:
        return bool(low <= sample[0] and sample[-1] <= high)

    for unit in (1, 1e3, 1e6, 1e9):
        if within(*(unit * end for end in _RECENT_SECONDS)) and np.ptp(sample) > unit * _HOUR:
            return True
    if event and within(_SERIAL_DAYS[0], _RECENT_DAYS[1]) and not _rounded(sample):
        return whole or within(*_RECENT_DAYS)
    if whole and within(*_RECENT_DAYS) and not _rounded(sample):
        return True
    return whole and sample[-1] < 1e14 and _are_run_together(sample.astype(np.int64))


def _are_run_together(numbers: Ints) -> bool:
    """As 20240110, 10012024, 240110 or 202401, perhaps followed by the time of day."""
    digits = len(str(numbers[-1]))
    if digits in (12, 14):
        numbers, digits = numbers // 10 ** (digits - 8), 8

    def between(part: Ints, low: int, high: int) -> bool:
        return bool(low <= part.min() and part.max() <= high)

    def day_and_month(one: Ints, other: Ints) -> bool:
        return any(
            between(month, 1, 12) and between(day, 1, 31)
            for month, day in ((one, other), (other, one))
        )

    left, middle, right = numbers // 10_000, numbers // 100 % 100, numbers % 100
    if digits in (7, 8):
        return (between(left, *_YEARS) and day_and_month(middle, right)) or (
            between(numbers % 10_000, *_YEARS) and day_and_month(left // 100, left % 100)
        )
    if digits != 6:
        return False
    if between(numbers // 100, 1900, _YEARS[1]) and between(right, 1, 12):
        return True
    # Amounts in a narrow band can pass for days of one month, so the months must vary.
    return len(np.unique(middle)) > 3 and (
        (day_and_month(left, middle) and len(np.unique(left)) > 3) or day_and_month(middle, right)
    )


def _are_serial_numbers(values: Floats, distinct: Floats) -> bool:
    if len(distinct) <= _FEW or _rounded(distinct):
        return False
    digits, (low, high) = len(f"{distinct[0]:.0f}"), np.quantile(distinct, [0.25, 0.75])
    flat = digits > _LONG or high - low > _FLAT * np.ptp(distinct)
    if digits == len(f"{distinct[-1]:.0f}") >= _LONG and len(distinct) > _MANY and flat:
        return True
    if len(distinct) == len(values):
        steps = np.diff(distinct)
        # Measurements as close together as these would often have been equal.
        return len(values) > _MANY and (steps == 1).sum() >= 2 * _REPEATS
    # The rows of each subject lie together, and the subjects are numbered without many gaps.
    together = np.count_nonzero(np.diff(values)) + 1 == len(distinct)
    dense = np.median(np.diff(distinct)) == 1
    # A file sorted by age looks the same, but for ages being small and unevenly common.
    counts = np.unique(values, return_counts=True)[1]
    even = 2 * np.count_nonzero(counts == np.median(counts)) > len(counts) + _FEW
    if dense and distinct[0] >= 1000 and even:
        return True
    return bool(together and dense and (distinct[0] >= 1000 or (distinct[0] <= 1 and even)))
