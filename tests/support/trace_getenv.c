/* Preloaded: appends the name of each variable that is read to the file $GETENV_LOG. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

extern char **environ;

static char *value_of(const char *name) {
    size_t length = strlen(name);
    for (char **entry = environ; entry && *entry; entry++)
        if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=')
            return *entry + length + 1;
    return NULL;
}

char *getenv(const char *name) {
    int log = open(value_of("GETENV_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(log, "%s\n", name);
    close(log);
    return value_of(name);
}

char *secure_getenv(const char *name) { return getenv(name); }
