import java.io.Reader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/**
 * Runs Flink SQL in this process: RunSql SETTINGS_FILE STATEMENT...
 * After each job it prints the job's own run time, which leaves out JVM start-up and planning.
 */
public class RunSql {
    public static void main(String[] arguments) throws Exception {
        Properties properties = new Properties();
        try (Reader reader = Files.newBufferedReader(Path.of(arguments[0]))) {
            properties.load(reader);
        }
        Map<String, String> settings = new HashMap<>();
        properties.forEach((key, value) -> settings.put((String) key, (String) value));
        TableEnvironment tables = TableEnvironment.create(
                EnvironmentSettings.newInstance().withConfiguration(Configuration.fromMap(settings)).build());

        for (int i = 1; i < arguments.length; i++) {
            TableResult result = tables.executeSql(arguments[i]);
            if (result.getJobClient().isPresent()) {
                JobClient job = result.getJobClient().get();
                System.out.println("job milliseconds: " + job.getJobExecutionResult().get().getNetRuntime());
            }
        }
        System.exit(0);
    }
}
